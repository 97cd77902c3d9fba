from django.db import models


class Subscriber(models.Model):
    name = models.CharField(max_length=40)
    grace_ends_at = models.DateTimeField(null=True)
    status = models.CharField(max_length=20, default="giving_notice")


class Resource(models.Model):
    subscriber = models.ForeignKey(Subscriber, models.CASCADE, related_name="resources")
    name = models.CharField(max_length=40)

    class Meta:
        ordering = ["pk"]
