from django.db import models


class Account(models.Model):
    balance = models.IntegerField(default=0)
    status = models.CharField(max_length=20, default="closing")

    def __str__(self):
        return f"Account {self.pk}"
