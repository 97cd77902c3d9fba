from django.db import models


class Node(models.Model):
    """A row whose bodies interpret a plan."""

    name = models.CharField(max_length=20, primary_key=True)
    status = models.CharField(max_length=20, blank=True)


class Request(models.Model):
    """A row that waits for a manual event until ``deadline``."""

    name = models.CharField(max_length=20, primary_key=True)
    status = models.CharField(max_length=20, blank=True)
    deadline = models.DateTimeField()


class Entry(models.Model):
    """A fact written inside the engine's transaction, so that a rollback deletes it."""

    tick = models.IntegerField(primary_key=True)
    kind = models.CharField(max_length=20)
    name = models.CharField(max_length=20)
    detail = models.TextField()


class Listener(models.Model):
    """A row whose body interprets an event plan."""

    name = models.CharField(max_length=20, primary_key=True)
    status = models.CharField(max_length=20, blank=True)
    deadline = models.DateTimeField()
    result_count = models.IntegerField(default=0)
