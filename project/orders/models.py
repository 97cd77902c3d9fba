from decimal import Decimal

from django.conf import settings
from django.core.validators import MinValueValidator
from django.db import models
from django_fsm import FSMField, transition


class Product(models.Model):
    name = models.CharField(max_length=80)
    price = models.DecimalField(max_digits=8, decimal_places=2)
    stock = models.PositiveIntegerField()

    def __str__(self):
        return self.name


class Warehouse(models.Model):
    name = models.CharField(max_length=80)

    def __str__(self):
        return self.name


class Order(models.Model):
    Status = models.TextChoices("Status", "draft checking reviewing fulfilling fulfilled rejected cancelled")

    title = models.CharField(max_length=80)
    subtotal = models.DecimalField(max_digits=20, decimal_places=2, default=0, help_text="Set by Place.")
    tax = models.DecimalField(max_digits=20, decimal_places=2, default=0)
    problem = models.TextField(blank=True)
    notified = models.ManyToManyField(Warehouse, blank=True)
    status = FSMField(choices=Status, default="draft")

    def __str__(self):
        return self.title

    @property
    def total(self) -> Decimal:
        return self.subtotal + self.tax

    def calculate_subtotal(self) -> Decimal:
        return sum((line.product.price * line.quantity for line in self.lines.select_related("product")), Decimal())


class Line(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveSmallIntegerField(default=1, validators=[MinValueValidator(1)])

    def __str__(self):
        return f"{self.quantity} × {self.product}"


class Reservation(models.Model):
    Status = models.TextChoices("Status", "requested held out_of_stock released")

    order = models.ForeignKey(Order, models.CASCADE, related_name="reservations")
    line = models.ForeignKey(Line, models.CASCADE)
    status = FSMField(choices=Status, default="requested")

    def __str__(self):
        return f"Reservation of {self.line}"

    @transition(field=status, source="held", target="released")
    def release(self):
        Product.objects.filter(pk=self.line.product_id).update(stock=models.F("stock") + self.line.quantity)


class Review(models.Model):
    Status = models.TextChoices("Status", "waiting approved declined withdrawn")

    order = models.ForeignKey(Order, models.CASCADE, related_name="reviews")
    reviewer = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    reason = models.TextField(blank=True)
    status = FSMField(choices=Status, default="waiting")

    def __str__(self):
        return f"Review of {self.order} ({self.order.total:,}) by {self.reviewer}"


class Payment(models.Model):
    """A record of the fake payment provider."""

    idempotency_key = models.CharField(max_length=200, unique=True)
    order = models.ForeignKey(Order, models.CASCADE, related_name="payments")
    amount = models.DecimalField(max_digits=20, decimal_places=2)
    is_refunded = models.BooleanField("refunded", default=False)

    def __str__(self):
        return f"Payment of {self.amount}"
