from django.db import models


class Article(models.Model):
    weight = models.IntegerField(default=7)
    name = models.CharField(max_length=20)
    unit_price = models.IntegerField()


class Purchase(models.Model):
    priority = models.IntegerField(default=3)
    case_name = models.CharField(max_length=40)
    stage = models.CharField(max_length=20, default="processing")
    article = models.ForeignKey(Article, models.PROTECT)
    amount = models.IntegerField(default=10)
    reference = models.CharField(max_length=40, default="")


class Effect(models.Model):
    case_name = models.CharField(max_length=40)
    text = models.CharField(max_length=200)
