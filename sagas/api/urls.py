from django.urls import path

from sagas.api import messages, schedules, views, work_items
from sagas.api.repairs import build_repair_view
from sagas.enums import RepairAction as Action

app_name = "sagas-api"

# Ids are matched as strings, so that an invalid id gets a JSON response.
urlpatterns = [
    path("", views.Root.as_view(), name="root"),
    path("runs/", views.RunList.as_view(), name="runs"),
    path("runs/<str:id>/", views.RunDetail.as_view(), name="run"),
    path("runs/<str:id>/events/<str:name>/", views.SendEvent.as_view(), name="event"),
    path("runs/<str:id>/cancel/", build_repair_view(Action.CANCEL), name="cancel"),
    path("runs/<str:id>/retry/", build_repair_view(Action.RETRY), name="retry"),
    path("runs/<str:id>/restart/", build_repair_view(Action.RESTART), name="restart"),
    path("runs/<str:id>/history/", views.History.as_view(), name="history"),
    path("runs/<str:id>/steps/", views.Steps.as_view(), name="steps"),
    path("runs/<str:id>/joins/", views.Joins.as_view(), name="joins"),
    path("runs/<str:id>/legs/", views.Legs.as_view(), name="legs"),
    path("runs/<str:id>/legs/<str:part_id>/retry/", build_repair_view(Action.RETRY_ACTIVITY), name="retry-activity"),
    path("runs/<str:id>/legs/<str:part_id>/fail/", build_repair_view(Action.FAIL_ACTIVITY), name="fail-activity"),
    path(
        "runs/<str:id>/legs/<str:part_id>/abandon/", build_repair_view(Action.ABANDON_ACTIVITY), name="abandon-activity"
    ),
    path(
        "runs/<str:id>/legs/<str:part_id>/acknowledge/",
        build_repair_view(Action.ACKNOWLEDGE_RESULT),
        name="acknowledge-result",
    ),
    path("runs/<str:id>/compensations/", views.Compensations.as_view(), name="compensations"),
    path("runs/<str:id>/compensations/<str:part_id>/retry/", build_repair_view(Action.RETRY_UNDO), name="retry-undo"),
    path("runs/<str:id>/compensations/<str:part_id>/skip/", build_repair_view(Action.SKIP_UNDO), name="skip-undo"),
    path(
        "runs/<str:id>/compensations/<str:part_id>/abandon/",
        build_repair_view(Action.ABANDON_UNDO),
        name="abandon-undo",
    ),
    path("messages/", messages.MessageList.as_view(), name="messages"),
    path("messages/<str:id>/publish/", messages.Republish.as_view(), name="republish-message"),
    path("schedules/", schedules.ScheduleList.as_view(), name="schedules"),
    path("schedules/<str:name>/", schedules.ScheduleDetail.as_view(), name="schedule"),
    path("schedules/<str:name>/occurrences/", schedules.OccurrenceList.as_view(), name="occurrences"),
    path("schedules/<str:name>/pause/", schedules.Pause.as_view(), name="pause-schedule"),
    path("schedules/<str:name>/resume/", schedules.Resume.as_view(), name="resume-schedule"),
    path("schedules/<str:name>/run/", schedules.RunNow.as_view(), name="run-schedule"),
    path("schedules/<str:name>/backfill/", schedules.Backfill.as_view(), name="backfill-schedule"),
    path("schedules/<str:name>/skip-queued/", schedules.SkipQueued.as_view(), name="skip-queued"),
    path("inbox/", views.Inbox.as_view(), name="inbox"),
    path("work-items/", work_items.WorkItemList.as_view(), name="work-items"),
    path("work-items/<str:id>/", work_items.WorkItemDetail.as_view(), name="work-item"),
    path("work-items/<str:id>/claim/", work_items.ClaimWorkItem.as_view(), name="work-item-claim"),
    path("work-items/<str:id>/release/", work_items.ReleaseWorkItem.as_view(), name="work-item-release"),
    path("work-items/<str:id>/assign/", work_items.AssignWorkItem.as_view(), name="work-item-assign"),
    path("work-items/<str:id>/events/<str:name>/", work_items.SendWorkItemEvent.as_view(), name="work-item-event"),
    path("work-items/<str:id>/files/<str:name>/", work_items.WorkItemFile.as_view(), name="work-item-file"),
    path("workflows/", views.WorkflowList.as_view(), name="workflows"),
]
