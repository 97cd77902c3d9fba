from django.db import models


class Product(models.Model):
    price = models.IntegerField(default=0)
    stock = models.IntegerField(default=0)


class Order(models.Model):
    """A row whose workflow executes a generated body."""

    status = models.CharField(max_length=20, default="working")
    total = models.IntegerField(default=0)
    quantity = models.IntegerField(default=0)
    product = models.ForeignKey(Product, models.PROTECT)
    deadline = models.DateTimeField(null=True)


class Line(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    product = models.ForeignKey(Product, models.PROTECT, related_name="lines")
    price = models.IntegerField()

    class Meta:
        ordering = ["pk"]


class Approval(models.Model):
    """A child leg that waits for a manual event."""

    status = models.CharField(max_length=20, default="pending")
    price = models.IntegerField(default=0)
    stock = models.IntegerField(default=0)


class Effect(models.Model):
    """One call of a step, activity or undo. It is a row, so that a rollback deletes it."""

    text = models.TextField()
