from django import forms
from django.contrib import admin

from project.demo.inlines import LinkedInline
from project.orders.models import Line, Order, Payment, Product, Reservation, Review, Warehouse
from sagas.admin import WorkflowAdminMixin

admin.site.register(Product, list_display=["name", "price", "stock"], search_fields=["name"])
admin.site.register(Warehouse, search_fields=["name"])


class LineFormSet(forms.BaseInlineFormSet):
    def clean(self):
        """Reject edits from a page that was loaded before the order was placed. The admin would ignore them."""
        super().clean()
        # The lock prevents the order from being placed until the lines are saved.
        order = Order.objects.select_for_update().filter(pk=self.instance.pk).first()
        if order and order.status != "draft" and any(map(self.is_edited, self.forms)):
            raise forms.ValidationError(
                "Nothing was saved: this order is no longer a draft, so its lines cannot change."
            )

    def is_edited(self, form):
        is_submitted = form.add_prefix("quantity") in self.data
        return is_submitted and (form.changed_data or form.add_prefix("DELETE") in self.data)


class LineInline(admin.TabularInline):
    model = Line
    formset = LineFormSet
    extra = 0

    def has_add_permission(self, request, obj):
        return is_draft(obj) and super().has_add_permission(request, obj)

    def has_change_permission(self, request, obj=None):
        return is_draft(obj) and super().has_change_permission(request, obj)

    def has_delete_permission(self, request, obj=None):
        return is_draft(obj) and super().has_delete_permission(request, obj)


def is_draft(order):
    return order is None or order.status == "draft"


class OwnReviewsMixin:
    def get_queryset(self, request):
        reviews = super().get_queryset(request).select_related("order", "reviewer")
        return reviews if request.user.is_superuser else reviews.filter(reviewer=request.user)


class ReviewInline(OwnReviewsMixin, LinkedInline):
    model = Review


class PaymentInline(LinkedInline):
    model = Payment


class ReservationInline(LinkedInline):
    model = Reservation


@admin.register(Order)
class OrderAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    list_display = ["title", "status", "problem"]
    list_filter = ["status"]
    search_fields = ["title"]
    readonly_fields = ["subtotal", "tax", "problem", "notified"]
    inlines = [LineInline, ReviewInline, PaymentInline, ReservationInline]


@admin.register(Reservation)
class ReservationAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    list_display = ["__str__", "order", "status"]
    list_filter = ["status"]
    search_fields = ["order__title", "line__product__name"]
    readonly_fields = ["order", "line"]

    def get_queryset(self, request):
        return super().get_queryset(request).select_related("order", "line__product")

    def has_add_permission(self, request):
        return False


@admin.register(Review)
class ReviewAdmin(WorkflowAdminMixin, OwnReviewsMixin, admin.ModelAdmin):
    list_display = ["order", "get_amount", "reviewer", "status"]
    list_filter = ["status"]
    search_fields = ["order__title", "reviewer__username"]
    fields = readonly_fields = ["order", "get_amount", "reviewer", "reason", "status"]

    @admin.display(description="amount")
    def get_amount(self, review):
        return f"{review.order.total:,}"

    def has_add_permission(self, request):
        return False
