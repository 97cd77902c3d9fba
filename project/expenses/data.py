"""The demo's expenses, and the people who decide on them. None of these people is staff."""

from decimal import Decimal

from django.contrib.auth.models import Group, Permission, User
from django.core.files.base import ContentFile

from project.expenses.models import Expense

GROUPS_BY_USERNAME = {"erik": [], "maria": ["Managers", "Finance"], "frank": ["Finance"], "dora": ["Directors"]}
AMOUNTS_BY_TITLE = {"Taxi to the airport": "42.50", "Conference ticket": "890.00", "Team lunch": "186.20"}


def create_expenses() -> None:
    users = {name: User.objects.create_user(name, f"{name}@example.com") for name in GROUPS_BY_USERNAME}
    for username, names in GROUPS_BY_USERNAME.items():
        users[username].groups.set(Group.objects.get_or_create(name=name)[0] for name in names)
    users["dora"].user_permissions.add(Permission.objects.get(codename="assign_workitem"))
    for number, (title, amount) in enumerate(AMOUNTS_BY_TITLE.items(), 1):
        receipt = ContentFile(f"{title}: {amount}\n".encode(), f"receipt-{number}.txt")
        Expense.objects.create(
            title=title, amount=Decimal(amount), receipt=receipt, employee=users["erik"], manager=users["maria"]
        )
