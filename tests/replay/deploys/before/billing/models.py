from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=20)
    price = models.IntegerField()
    legacy_code = models.CharField(max_length=20, default="legacy")


class Order(models.Model):
    case_name = models.CharField(max_length=40)
    status = models.CharField(max_length=20, default="processing")
    product = models.ForeignKey(Product, models.PROTECT)
    total = models.IntegerField(default=10)
    code = models.CharField(max_length=40, default="")
    coupon = models.CharField(max_length=20, default="spring")


class Effect(models.Model):
    case_name = models.CharField(max_length=40)
    text = models.CharField(max_length=200)
