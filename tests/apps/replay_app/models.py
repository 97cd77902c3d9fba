from django.db import models


class Case(models.Model):
    """A row whose workflow executes the body that a test registers under ``script``."""

    script = models.CharField(max_length=20)
    status = models.CharField(max_length=20, default="working")
    count = models.IntegerField(default=0)
    text = models.CharField(max_length=200, default="")
    data = models.JSONField(default=dict)
    scan = models.FileField(blank=True)
    favourite = models.ForeignKey("Note", null=True, on_delete=models.SET_NULL)

    def __str__(self):
        return self.script


class Part(models.Model):
    """A row whose workflow waits for a manual event. Tests use it as a child leg."""

    name = models.CharField(max_length=40)
    status = models.CharField(max_length=20, default="pending")


class Line(models.Model):
    case = models.ForeignKey(Case, on_delete=models.CASCADE, related_name="lines")
    name = models.CharField(max_length=40)


class Note(models.Model):
    text = models.CharField(max_length=200)


class Contract(models.Model):
    signers = models.CharField(max_length=200, default="")
    status = models.CharField(max_length=20, default="collecting")


class Signature(models.Model):
    contract = models.ForeignKey(Contract, on_delete=models.CASCADE)
    party = models.CharField(max_length=80)
    status = models.CharField(max_length=20, default="requested")
