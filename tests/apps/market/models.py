from django.db import models


class Purchase(models.Model):
    amount = models.DecimalField(max_digits=10, decimal_places=2)
    payment = models.CharField(max_length=100, blank=True)
    payment_reference = models.CharField(max_length=40, blank=True)
    carrier = models.CharField(max_length=20, blank=True)
    status = models.CharField(max_length=20, default="authorising")


class PurchaseLine(models.Model):
    purchase = models.ForeignKey(Purchase, models.CASCADE, related_name="lines")
    sku = models.CharField(max_length=20)

    class Meta:
        ordering = ["pk"]


class Pickup(models.Model):
    purchase = models.ForeignKey(Purchase, models.CASCADE, related_name="pickups")
    carrier = models.CharField(max_length=20)
    status = models.CharField(max_length=20, default="offered")


class FraudReview(models.Model):
    purchase = models.OneToOneField(Purchase, models.CASCADE, related_name="review")
    status = models.CharField(max_length=20, default="open")
