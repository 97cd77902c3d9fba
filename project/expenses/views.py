from django import forms
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.shortcuts import redirect, render

from project.expenses.models import Expense


class ExpenseForm(forms.ModelForm):
    manager = forms.ModelChoiceField(User.objects.filter(groups__name="Managers"), empty_label=None)

    class Meta:
        model = Expense
        fields = ["title", "amount", "receipt", "manager"]


@login_required
def list_expenses(request):
    """List the user's own expenses, and accept a new one."""
    arguments = (request.POST, request.FILES) if request.method == "POST" else ()
    form = ExpenseForm(*arguments, instance=Expense(employee=request.user))
    form.fields["manager"].queryset = form.fields["manager"].queryset.exclude(pk=request.user.pk)
    if form.is_valid():
        form.save()
        return redirect("expenses")
    context = {"title": "Your expenses", "form": form, "expenses": request.user.expenses.order_by("-pk")[:20]}
    return render(request, "expenses/list.html", context)
