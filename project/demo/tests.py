from django.contrib import admin
from django.contrib.auth.models import User
from django.test import TestCase
from django.urls import reverse

from project.contracts.models import Contract
from project.contracts.workflows import ContractFlow
from project.demo import data
from project.demo.tour import TOUR_STEPS
from project.orders.models import Order, Review
from project.orders.workflows import OrderFlow
from sagas.testing import settle


class SiteTests(TestCase):
    @classmethod
    def setUpTestData(cls):
        data.load_demo_data("generated")
        for order in Order.objects.all():
            OrderFlow.place.send(order)
        ContractFlow.send_out.send(Contract.objects.get())
        settle()

    def setUp(self):
        self.client.force_login(User.objects.get(username=data.USERNAME))

    def test_admin_index_links_to_every_tour_step(self):
        response = self.client.get("/", follow=True)
        for step in TOUR_STEPS:
            self.assertContains(response, f'href="{step.path}"')
            self.assertEqual(self.client.get(step.path).status_code, 200)

    def test_changelist_and_change_page_of_every_model_load(self):
        for model in admin.site._registry:
            prefix = f"admin:{model._meta.app_label}_{model._meta.model_name}"
            paths = [reverse(f"{prefix}_changelist")]
            if model._meta.managed:
                paths += [reverse(f"{prefix}_change", args=[row.pk]) for row in model.objects.all()[:1]]
            for path in paths:
                with self.subTest(path):
                    self.assertEqual(self.client.get(path, follow=True).status_code, 200)

    def test_schema_lists_workflow_endpoints_and_requires_staff(self):
        self.assertIn("/api/sagas/runs/", self.client.get("/api/schema/?format=json").json()["paths"])
        self.client.logout()
        self.assertEqual(self.client.get("/api/schema/").status_code, 403)

    def test_reviewer_inbox_contains_only_own_review(self):
        self.assertTrue(self.client.login(username="legal", password="generated"))
        (run,) = self.client.get("/api/sagas/inbox/").json()["results"]
        review = User.objects.get(username="legal").review_set.get()
        self.assertEqual((run["workflow"], run["object_id"]), ("orders.ReviewFlow", str(review.pk)))

    def test_reviewer_sees_only_own_review_with_its_amount(self):
        self.client.force_login(User.objects.get(username="legal"))
        for path in ["/admin/orders/review/", "/admin/orders/order/2/change/", "/admin/sagas/inbox/"]:
            with self.subTest(path):
                self.assertContains(self.client.get(path), "2,505.60")
                self.assertNotRegex(self.client.get(path).text, r"\bfinance\b")
        other_review = Review.objects.get(reviewer__username="finance")
        self.assertRedirects(self.client.get(f"/admin/orders/review/{other_review.pk}/change/"), "/admin/")

    def test_every_list_has_search(self):
        for model in [model for model in admin.site._registry if model.__module__.startswith("project.")]:
            with self.subTest(model):
                path = reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")
                self.assertEqual(self.client.get(path, {"q": "no-such-row"}).context["cl"].result_count, 0)

    def test_fields_used_by_workflow_are_read_only(self):
        for path, editable_fields in {
            "travel/trip/1": [],
            "travel/flight/1": [],
            "travel/hotel/1": [],
            "contracts/contract/1": ["deadline"],
        }.items():
            with self.subTest(path):
                form = self.client.get(f"/admin/{path}/change/").context["adminform"].form
                self.assertEqual(list(form.fields), editable_fields)

    def test_title_change_after_send_out_is_rejected(self):
        values = {"title": "New title", "deadline_0": "2100-01-01", "deadline_1": "00:00"}
        self.assertContains(self.client.post("/admin/contracts/contract/1/change/", values), "its title is final")


class OrderFormTests(TestCase):
    @classmethod
    def setUpTestData(cls):
        data.load_demo_data("generated")

    def post_order(self, changes):
        """Submit the page of order 1 as it was loaded for the draft, with a new title and `changes`."""
        values = {"title": "New title", "lines-0-id": 1, "lines-0-product": 1, "lines-0-quantity": 1}
        for prefix, form_count in {"lines": 1, "reviews": 0, "payments": 0, "reservations": 0}.items():
            values |= {f"{prefix}-TOTAL_FORMS": form_count, f"{prefix}-INITIAL_FORMS": form_count}
        self.client.force_login(User.objects.get(username=data.USERNAME))
        return self.client.post("/admin/orders/order/1/change/", values | changes)

    def get_stored_values(self):
        order = Order.objects.get(pk=1)
        return order.title, list(order.lines.order_by("pk").values_list("quantity", flat=True))

    def test_lines_of_draft_are_editable(self):
        self.post_order({"lines-0-quantity": 5})
        self.assertEqual(self.get_stored_values(), ("New title", [5, 2]))

    def test_zero_quantity_is_invalid(self):
        self.assertContains(self.post_order({"lines-0-quantity": 0}), "greater than or equal to 1")

    def test_line_edits_after_place_are_rejected(self):
        OrderFlow.place.send(Order.objects.get(pk=1))
        new_line = {"lines-TOTAL_FORMS": 2, "lines-1-product": 3, "lines-1-quantity": 1}
        for changes in [{"lines-0-quantity": 5}, {"lines-0-DELETE": "on"}, new_line]:
            with self.subTest(changes):
                self.assertContains(self.post_order(changes), "its lines cannot change")
                self.assertEqual(self.get_stored_values(), ("Small order", [1, 2]))

    def test_title_is_editable_after_place(self):
        OrderFlow.place.send(Order.objects.get(pk=1))
        self.post_order({})
        self.assertEqual(self.get_stored_values(), ("New title", [1, 2]))
