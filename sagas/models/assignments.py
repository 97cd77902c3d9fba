"""Work items, the users and groups that each one concerns, and delegations."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any, ClassVar, Self
from uuid import UUID

from django.conf import settings
from django.db import models
from django.db.models import Case, Exists, F, OuterRef, Q, When
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from sagas.actors import Actor, has_groups, is_active_user, select_active_users
from sagas.definition import registry
from sagas.definition.assignments import Assignment
from sagas.enums import ParticipantRole, WorkItemStatus
from sagas.models.base import BaseModel, PrimaryManager, build_foreign_key, build_text_field

if TYPE_CHECKING:
    from sagas.models.runs import Run

PRIORITY_ORDER = ("-priority", "sort_at", "opened_at", "id")
DUE_ORDER = ("sort_at", "-priority", "opened_at", "id")


class WorkItemQuerySet(models.QuerySet["WorkItem"]):
    def filter_open(self) -> Self:
        return self.filter(status=WorkItemStatus.OPEN)

    def filter_assigned(self) -> Self:
        """Keep the open items whose assignee may act."""
        return self.filter_open().filter(_build_assigned_condition())

    def filter_unactionable(self) -> Self:
        """Keep the open items on which nobody can act."""
        is_excluded = Q(pk__in=_select_participants(ParticipantRole.EXCLUDED, item=OuterRef(OuterRef(OuterRef("pk"))))
                        .values("user"))  # fmt: skip
        candidates = _select_participants(ParticipantRole.CANDIDATE, item=OuterRef("pk"))
        users = select_active_users().exclude(is_excluded)
        lookups = {"user": "pk"} | ({"group": "groups", "group_name": "groups__name"} if has_groups() else {})
        items = self.filter_open().filter(~_build_assigned_condition())
        for column, lookup in lookups.items():
            items = items.filter(~Exists(candidates.filter(Exists(users.filter(**{lookup: OuterRef(column)})))))
        return items

    def for_user(self, user: Actor) -> Self:
        """Return the open items on which ``user`` may act, by priority and then due date."""
        if not is_active_user(user):
            return self.none()
        return self.for_principals(user, [user.pk, *Delegation.get_delegator_keys(user)])

    def for_principals(self, user: Actor, keys: Sequence[object]) -> Self:
        """Return the open items on which ``user`` may act as one of the active users whose primary key is given."""
        if not keys:
            return self.none()
        groups = _fetch_groups(keys)
        conditions = []
        for key in keys:
            candidates = _select_participants(ParticipantRole.CANDIDATE).filter(_match_members([key], groups[key]))
            is_candidate = Q(Exists(candidates.filter(item=OuterRef("pk"))))
            conditions.append(is_candidate if key == user.pk else is_candidate & ~_is_excluded(key))
        can_act = Case(
            When(_build_assigned_condition(), then=Q(assignee__in=keys)),
            default=reduce(or_, conditions),
            output_field=models.BooleanField(),
        )
        # This condition is redundant. It lets the database start from the participants' indexes.
        participants = Participant.objects.filter(_match_members(keys, [g for each in groups.values() for g in each]))
        items = self.filter_open().filter(pk__in=participants.values("item"))
        return items.filter(can_act, ~_is_excluded(user.pk)).order_by(*PRIORITY_ORDER)


class WorkItemManager(PrimaryManager["WorkItem"].from_queryset(WorkItemQuerySet)):  # type: ignore[misc]
    pass


class WorkItem(BaseModel):
    """One visit to a state that has an assignment."""

    id = models.UUIDField(primary_key=True, editable=False)
    run: Run = build_foreign_key("sagas.Run", "work_items", cascade=True)
    run_id: UUID
    workflow = models.CharField(_("workflow"), max_length=200)
    state = models.CharField(_("state"), max_length=100)
    visit = models.IntegerField()
    status = models.CharField(_("status"), max_length=10, choices=WorkItemStatus.choices)
    # The row's name, stored so that it can be searched.
    title: str = build_text_field()
    assignee: Any = build_foreign_key(settings.AUTH_USER_MODEL, null=True)
    assignee_id: Any
    # A claim, unlike an assignment, is valid only while the assignee is a candidate.
    is_claimed = models.BooleanField(default=False)
    priority = models.IntegerField(_("priority"), default=0)
    due_at = models.DateTimeField(_("due"), null=True, blank=True)
    # due_at, or the latest datetime if that is null. MariaDB cannot index NULLS LAST.
    sort_at = models.DateTimeField()
    opened_at = models.DateTimeField(_("opened"))
    closed_at = models.DateTimeField(_("closed"), null=True, blank=True)

    objects: ClassVar[Any] = WorkItemManager()

    class Meta:
        verbose_name = _("work item")
        verbose_name_plural = _("work items")
        default_permissions = ()
        permissions = (("assign_workitem", "Can assign work items"),)
        indexes = (
            models.Index(fields=("run", "visit"), name="sagas_workitem_run"),
            models.Index(fields=("assignee", "status"), name="sagas_workitem_assignee"),
            models.Index(fields=("status", *PRIORITY_ORDER[:3]), name="sagas_workitem_priority"),
            models.Index(fields=("status", *DUE_ORDER[:3]), name="sagas_workitem_due"),
        )

    def __str__(self) -> str:
        return self.title or str(self.id)

    @property
    def is_open(self) -> bool:
        return self.status == WorkItemStatus.OPEN

    @property
    def is_overdue(self) -> bool:
        return self.is_open and self.due_at is not None and self.due_at <= timezone.now()

    @property
    def assignment(self) -> Assignment | None:
        definition = registry.definitions.get(self.workflow)
        state = definition.get_state(self.state) if definition else None
        return state.assignment if state else None


class Participant(BaseModel):
    """A user or a group with a role in an open work item. Exactly one of the three is set."""

    id = models.BigAutoField(primary_key=True)
    item: WorkItem = build_foreign_key("sagas.WorkItem", "participants", cascade=True)
    item_id: UUID
    role = models.CharField(max_length=10, choices=ParticipantRole.choices)
    user: Any = build_foreign_key(settings.AUTH_USER_MODEL, null=True)
    user_id: Any
    group: Any = build_foreign_key("auth.Group", null=True)
    group_id: Any
    # A group that is declared by name need not exist yet.
    group_name = models.CharField(max_length=150, null=True, blank=True)

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(fields=("item", "role"), name="sagas_participant_item"),
            models.Index(fields=("user", "role"), name="sagas_participant_user"),
            models.Index(fields=("group",), name="sagas_participant_group"),
            models.Index(fields=("group_name",), name="sagas_participant_name"),
        )

    def __str__(self) -> str:
        return self.role


class Delegation(BaseModel):
    """From ``starts_at`` until ``ends_at``, ``delegate`` may act wherever ``user`` may."""

    id = models.BigAutoField(primary_key=True)
    user: Any = build_foreign_key(settings.AUTH_USER_MODEL)
    user_id: Any
    delegate: Any = build_foreign_key(settings.AUTH_USER_MODEL)
    delegate_id: Any
    starts_at = models.DateTimeField(_("starts"))
    ends_at = models.DateTimeField(_("ends"))

    class Meta:
        verbose_name = _("delegation")
        verbose_name_plural = _("delegations")
        indexes = (
            models.Index(fields=("delegate", "ends_at"), name="sagas_delegation_delegate"),
            models.Index(fields=("user", "ends_at"), name="sagas_delegation_user"),
        )
        constraints = (
            models.CheckConstraint(
                condition=Q(ends_at__gt=F("starts_at")),
                name="sagas_delegation_period",
                violation_error_message=_("The end must be later than the start."),
            ),
        )

    def __str__(self) -> str:
        return f"{self.user} → {self.delegate}"

    @classmethod
    def get_delegator_keys(cls, delegate: Actor) -> list[object]:
        """Return the primary keys of the active users for whom ``delegate`` may act now."""
        now = timezone.now()
        current = cls.objects.filter(delegate=delegate.pk, starts_at__lte=now, ends_at__gt=now)
        current = current.filter(Exists(select_active_users().filter(pk=OuterRef("user")))).exclude(user=delegate.pk)
        return list(dict.fromkeys(current.order_by("id").values_list("user", flat=True)))


def _select_participants(role: ParticipantRole, **lookups: object) -> models.QuerySet[Participant]:
    return Participant.objects.filter(role=role, **lookups)


def _is_excluded(key: object) -> Q:
    return Q(Exists(_select_participants(ParticipantRole.EXCLUDED, user=key, item=OuterRef("pk"))))


def _fetch_groups(keys: Collection[object]) -> defaultdict[object, list[tuple[int, str]]]:
    """Return the id and the name of each user's groups, by the user's primary key."""
    groups = defaultdict(list)
    if has_groups():
        members = select_active_users().filter(pk__in=keys, groups__isnull=False)
        for key, group_id, name in members.values_list("pk", "groups", "groups__name"):
            groups[key].append((group_id, name))
    return groups


def _match_members(keys: Collection[object], groups: Collection[tuple[int, str]]) -> Q:
    return Q(user__in=keys) | Q(group__in=[key for key, _name in groups]) | Q(group_name__in=[n for _key, n in groups])


def _build_assigned_condition() -> Q:
    """Match the items whose assignee is active and, after a claim, is still a candidate."""
    assignee = OuterRef(OuterRef("assignee"))
    is_member = Q(user=OuterRef("assignee"))
    if has_groups():
        users = select_active_users().filter(pk=assignee)
        is_member |= Q(Exists(users.filter(Q(groups=OuterRef("group")) | Q(groups__name=OuterRef("group_name")))))
    is_candidate = Exists(_select_participants(ParticipantRole.CANDIDATE, item=OuterRef("pk")).filter(is_member))
    is_active = Exists(select_active_users().filter(pk=OuterRef("assignee")))
    return Q(assignee__isnull=False) & Q(is_active) & (Q(is_claimed=False) | Q(is_candidate))
