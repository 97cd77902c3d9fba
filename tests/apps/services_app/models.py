"""Rows with every kind of status column, key and inheritance."""

from uuid import uuid4

from django.db import models
from django_fsm import ConcurrentTransitionMixin, FSMField, FSMIntegerField, FSMModelMixin, transition


class Archive(models.Model):
    pass


class Columns(models.Model):
    title = models.CharField(max_length=100, blank=True)
    count = models.IntegerField(default=0)
    due = models.DateTimeField(null=True, blank=True)

    class Meta:
        abstract = True


class PlainStatus(Columns):
    status = models.CharField(max_length=20, default="draft", blank=True)

    class Meta:
        abstract = True


class Paper(PlainStatus):
    archive = models.ForeignKey(Archive, models.CASCADE, null=True, blank=True)


class PaperProxy(Paper):
    class Meta:
        proxy = True


class Thesis(Paper):
    subject = models.CharField(max_length=20, blank=True)


class Poster(Paper):
    pass


class Sheet(PlainStatus):
    """For the workflows that tests declare themselves."""

    payment = models.CharField(max_length=20, default="unpaid")
    updated = models.DateTimeField(auto_now=True)


class Part(PlainStatus):
    sheet = models.ForeignKey(Sheet, models.CASCADE, null=True)


class UuidPaper(PlainStatus):
    id = models.UUIDField(primary_key=True, default=uuid4)


class UuidThesis(UuidPaper):
    pass


class CodedPaper(PlainStatus):
    code = models.CharField(primary_key=True, max_length=40)


class Visible(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(hidden=False)


class SoftPaper(PlainStatus):
    hidden = models.BooleanField(default=False)

    objects = Visible()
    everything = models.Manager()

    class Meta:
        base_manager_name = "objects"


class NumberedPaper(Columns):
    status = models.IntegerField(null=True, blank=True)


class FsmPaper(Columns):
    status = FSMField(default="draft")

    @transition(status, source="*", target="filed")
    def file(self):
        pass


class FsmProxy(FsmPaper):
    class Meta:
        proxy = True


class ProtectedPaper(Columns):
    status = FSMField(default="draft", protected=True)


class RefreshingPaper(FSMModelMixin, Columns):
    status = FSMField(default="draft", protected=True)


class ConcurrentPaper(ConcurrentTransitionMixin, Columns):
    status = FSMField(default="draft", protected=True)


class FsmNumberedPaper(Columns):
    status = FSMIntegerField(default=0, protected=True)
