"""The scenarios in the dump. A scenario has the same effects at whichever of its `Upgrade` points the upgrade happens.

generate_dump.py asserts that the release produces `expected_status` and `expected_effects`, and stores its results in
the dump. The test compares the results of the current code with those.
"""

from datetime import timedelta

from sagas import cancel, restart, retry

from . import workflows
from .actions import (
    add_part,
    cancel_part,
    confirm_part,
    edit_order,
    reject_part,
    repair_run,
    repair_stuck_record,
    send_event,
)
from .cases import SHUTDOWN_AT, Progress, Scenario, Upgrade, expand_scenarios

APPROVE = send_event("approve")
CANCEL = repair_run(cancel)
RETRY = repair_run(retry)
PARKED = Upgrade("parked")
PARKED_AFTER_JOIN = Upgrade("parked_after_join")
STUCK = Upgrade("stuck")
CHILD_FINISHED = Upgrade("child_finished", Progress.NOTHING)
ACTIVITY_PENDING = Upgrade("activity_pending", Progress.ALL_PASSES)
UNDO_PENDING = Upgrade("undo_pending", Progress.ALL_PASSES)
FINISHED = Upgrade("finished")
ERASED = Upgrade("erased", Progress.ERASE_VALUES)

CHECKOUT = ["validate", "charge card", "reserve stock"]
CHECKOUT_COMPLETED = [*CHECKOUT, "notify 25.00"]
CHECKOUT_UNDOS = ["undo reserve stock!", "refund card 25.00"]
CHECKOUT_REJECTED = [*CHECKOUT, *CHECKOUT_UNDOS, "error WorkflowError True"]
CHECKOUT_CANCELLED = [*CHECKOUT, "release parcel", *CHECKOUT_UNDOS]

CHECKOUT_SCENARIOS = [
    Scenario(
        "checkout",
        workflows.CheckoutFlow,
        [Upgrade("not_started", Progress.NOTHING), ACTIVITY_PENDING, PARKED]
        + [confirm_part("parcel"), CHILD_FINISHED, FINISHED, ERASED],
        "completed",
        CHECKOUT_COMPLETED,
    ),
    Scenario(
        "rejected_child",
        workflows.CheckoutFlow,
        [PARKED, reject_part("parcel"), CHILD_FINISHED, UNDO_PENDING, FINISHED, ERASED],
        "failed",
        CHECKOUT_REJECTED,
    ),
    Scenario(
        "cancelled_child",
        workflows.CheckoutFlow,
        [cancel_part("parcel"), CHILD_FINISHED],
        "failed",
        [*CHECKOUT, *CHECKOUT_UNDOS, "error WorkflowCancelled False"],
    ),
    Scenario(
        "cancellation",
        workflows.CheckoutFlow,
        [PARKED, CANCEL, Upgrade("cancel_pending", Progress.NOTHING), UNDO_PENDING, ERASED],
        "cancelled",
        CHECKOUT_CANCELLED,
    ),
    Scenario(
        "restart",
        workflows.CheckoutFlow,
        [PARKED, repair_run(restart, force=True), UNDO_PENDING, Upgrade("second_visit"), CANCEL],
        "cancelled",
        CHECKOUT_CANCELLED * 2,
    ),
]

FAILURE_SCENARIOS = [
    Scenario(
        "activity_error",
        workflows.CheckoutFlow,
        [Upgrade("retry_pending", Progress.ONE_ATTEMPT), confirm_part("parcel")],
        "completed",
        CHECKOUT_COMPLETED,
        failing_effect="charge card",
    ),
    Scenario(
        "activity_crash",
        workflows.CheckoutFlow,
        [Upgrade("leased"), confirm_part("parcel")],
        "completed",
        ["validate", "charge card", "charge card (deduplicated)", "reserve stock", "notify 25.00"],
        crashing_effect="charge card",
    ),
    Scenario(
        "activity_crash_and_cancellation",
        workflows.CheckoutFlow,
        [CANCEL, Upgrade("leased", Progress.NOTHING)],
        "cancelled",
        ["validate", "charge card", "charge card (deduplicated)", "refund card 25.00"],
        crashing_effect="charge card",
    ),
    Scenario(
        "activity_retried",
        workflows.CheckoutFlow,
        [STUCK, RETRY, Upgrade("retry_pending", Progress.NOTHING), confirm_part("parcel")],
        "completed",
        CHECKOUT_COMPLETED,
        failing_effect="charge card",
    ),
    Scenario(
        "activity_declared_failed",
        workflows.CheckoutFlow,
        [STUCK, repair_stuck_record("legs", "fail"), Upgrade("runnable", Progress.NOTHING)],
        "failed",
        ["validate", "error ActivityError False"],
        failing_effect="charge card",
    ),
    Scenario(
        "activity_in_doubt_and_cancellation",
        workflows.CheckoutFlow,
        [CANCEL, STUCK, RETRY],
        "cancelled",
        ["validate", "charge card", "refund card 25.00"],
        failing_effect="charge card",
    ),
    Scenario(
        "first_pass_error",
        workflows.CheckoutFlow,
        [STUCK, RETRY, confirm_part("parcel")],
        "completed",
        CHECKOUT_COMPLETED,
        failing_effect="validate",
    ),
    Scenario(
        "body_error",
        workflows.CheckoutFlow,
        [confirm_part("parcel"), STUCK, RETRY],
        "completed",
        CHECKOUT_COMPLETED,
        failing_effect="notify",
    ),
    Scenario(
        "body_error_and_cancellation",
        workflows.CheckoutFlow,
        [confirm_part("parcel"), STUCK, CANCEL, Upgrade("cancel_pending", Progress.NOTHING)],
        "cancelled",
        CHECKOUT_CANCELLED,
        failing_effect="notify",
    ),
    *(
        scenario
        for name, effect, progress in [
            ("function_undo", "undo reserve stock!", Progress.ALL_PASSES),
            ("activity_undo", "refund card 25.00", Progress.ONE_ATTEMPT),
        ]
        for scenario in [
            Scenario(
                f"{name}_error",
                workflows.CheckoutFlow,
                [reject_part("parcel"), Upgrade("retry_pending", progress)],
                "failed",
                CHECKOUT_REJECTED,
                failing_effect=effect,
            ),
            Scenario(
                f"{name}_retried",
                workflows.CheckoutFlow,
                [reject_part("parcel"), STUCK, RETRY],
                "failed",
                CHECKOUT_REJECTED,
                failing_effect=effect,
            ),
        ]
    ),
    Scenario(
        "undo_skipped",
        workflows.CheckoutFlow,
        [CANCEL, STUCK, repair_stuck_record("compensations", "skip"), Upgrade("skipped", Progress.NOTHING)],
        "cancelled",
        [*CHECKOUT, "release parcel", "refund card 25.00"],
        failing_effect="undo reserve stock!",
    ),
    Scenario(
        "undo_crash",
        workflows.CheckoutFlow,
        [CANCEL, Upgrade("leased")],
        "cancelled",
        [*CHECKOUT_CANCELLED, "refund card 25.00 (deduplicated)"],
        crashing_effect="refund card 25.00",
    ),
]

JOIN_SCENARIOS = [
    Scenario(
        "when_all",
        workflows.WhenAllFlow,
        [confirm_part("c"), PARKED, confirm_part("a"), confirm_part("b"), PARKED_AFTER_JOIN, APPROVE],
        "completed",
        ["result ['a', 'b', 'c']"],
    ),
    Scenario(
        "when_all_failure",
        workflows.WhenAllFlow,
        [reject_part("b"), confirm_part("a"), PARKED, confirm_part("c"), PARKED_AFTER_JOIN, APPROVE],
        "completed",
        ["release c", "release a", "result ['out of stock']"],
    ),
    Scenario(
        "when_any",
        workflows.WhenAnyFlow,
        [reject_part("a"), PARKED, confirm_part("c"), Upgrade("cancelling_loser", Progress.ONE_PASS)]
        + [PARKED_AFTER_JOIN, APPROVE],
        "completed",
        ["release b", "result c"],
    ),
    *(
        Scenario(
            name,
            workflows.QuorumFlow,
            [confirm_part("c"), PARKED, confirm_part("a"), PARKED_AFTER_JOIN, APPROVE],
            "completed",
            ["release b", "result ['c', 'a']"],
            order_fields={"timeout_days": timeout_days},
        )
        for name, timeout_days in [("quorum", None), ("quorum_before_timeout", 2)]
    ),
    *(
        Scenario(
            f"{name}_timeout",
            workflow,
            [reject_part("b"), PARKED],
            "failed",
            ["release c", "release a", "timeout"],
            order_fields={"timeout_days": 2},
        )
        for name, workflow in [
            ("when_all", workflows.WhenAllFlow),
            ("when_any", workflows.WhenAnyFlow),
            ("quorum", workflows.QuorumFlow),
        ]
    ),
    Scenario(
        "expired_timeout",
        workflows.WhenAllFlow,
        [reject_part("b"), Upgrade("overdue", Progress.NOTHING), Upgrade("cancelling_losers", Progress.ONE_PASS)],
        "failed",
        ["release c", "release a", "timeout"],
        order_fields={"timeout_days": 1},
        age=timedelta(days=2),
    ),
    Scenario(
        "continuing_losers",
        workflows.ContinuingLosersFlow,
        [PARKED, confirm_part("b"), PARKED_AFTER_JOIN, APPROVE, FINISHED, confirm_part("a"), reject_part("c")],
        "completed",
        ["result b"],
    ),
    Scenario(
        "first_finished",
        workflows.FirstFinishedFlow,
        [reject_part("c"), PARKED, confirm_part("a"), PARKED_AFTER_JOIN, APPROVE],
        "completed",
        ["release b", "result ['c', 'a']"],
    ),
    Scenario(
        "nested_tasks_win",
        workflows.TaskFlow,
        [ACTIVITY_PENDING, confirm_part("b"), PARKED, confirm_part("a"), PARKED_AFTER_JOIN, APPROVE],
        "completed",
        ["charge a", "charge b", "charge c", "release c", "refund c 9.50", "result ['a', 'b']"],
    ),
    Scenario(
        "nested_tasks_lose",
        workflows.TaskFlow,
        [confirm_part("a"), PARKED, confirm_part("c"), UNDO_PENDING, APPROVE],
        "completed",
        ["charge a", "charge b", "charge c", "release b", "release a", "refund b 9.50", "refund a 9.50", "result c"],
    ),
]

GROUP_AND_SCOPE_SCENARIOS = [
    Scenario(
        "parallel",
        workflows.ParallelFlow,
        [Upgrade("queued", Progress.ALL_PASSES), PARKED, confirm_part("a"), PARKED_AFTER_JOIN, APPROVE],
        "completed",
        ["charge card", "reserve stock", "result ['card', 'a', 'reserve stock']"],
    ),
    Scenario(
        "fail_fast",
        workflows.FailFastFlow,
        [confirm_part("a"), PARKED, reject_part("c"), Upgrade("stopping_siblings", Progress.ONE_PASS)]
        + [PARKED_AFTER_JOIN, APPROVE],
        "completed",
        ["release b", "release a", "result out of stock"],
    ),
    Scenario(
        "map",
        workflows.MapFlow,
        [Upgrade("queued", Progress.ONE_ATTEMPT), PARKED, APPROVE, Upgrade("unwinding", Progress.ONE_ATTEMPT), ERASED],
        "failed",
        ["charge x", "charge y", "charge z", *(f"refund {name} to Zoë 🏦" for name in "zyx")],
    ),
    Scenario(
        "nested_scopes",
        workflows.NestedScopeFlow,
        [PARKED, CANCEL, UNDO_PENDING, ERASED],
        "cancelled",
        ["charge outer", "charge inner", "charge trial", "refund trial 9.50", "charge deposit"]
        + ["release bolt", "refund deposit 9.50", "release assembly", "refund inner 9.50", "refund outer 9.50"],
    ),
    Scenario(
        "nested_scopes_complete",
        workflows.NestedScopeFlow,
        [PARKED, confirm_part("bolt")],
        "completed",
        ["charge outer", "charge inner", "charge trial", "refund trial 9.50", "charge deposit"],
    ),
    Scenario(
        "retained_undo",
        workflows.RetainedUndoFlow,
        [PARKED, APPROVE, Upgrade("next_state"), send_event("lose")],
        "failed",
        ["charge card", "refund card 9.50"],
    ),
]

DELIVER = send_event("deliver", key="delivery-1", note='Zoë\'s "door"\n🚪', amount="1.50")
DELIVERED = ["charge card", "deliver Zoë's \"door\"\n🚪 Decimal('1.50') by clerk", "email delivered"]
FIRST_APPROVAL = send_event("approve", key="approval-1", note="first")

EVENT_SCENARIOS = [
    Scenario(
        "held_event",
        workflows.RetainedUndoFlow,
        [DELIVER, Upgrade("held"), DELIVER, APPROVE, Upgrade("enqueued", Progress.ALL_PASSES), ERASED, DELIVER],
        "completed",
        DELIVERED,
    ),
    Scenario(
        "dropped_event",
        workflows.RetainedUndoFlow,
        [DELIVER, Upgrade("held"), CANCEL, FINISHED],
        "cancelled",
        ["charge card", "refund card 9.50"],
    ),
    Scenario(
        "enqueued_activity_error",
        workflows.RetainedUndoFlow,
        [APPROVE, DELIVER, STUCK, RETRY],
        "completed",
        DELIVERED,
        failing_effect="email delivered",
    ),
    Scenario(
        "wait_for",
        workflows.EventFlow,
        [PARKED, FIRST_APPROVAL, Upgrade("runnable", Progress.NOTHING), send_event("approve", note="second")]
        + [Upgrade("unconsumed_event"), FIRST_APPROVAL, confirm_part("a"), Upgrade("consumed_events")]
        + [FIRST_APPROVAL, send_event("approve", note="third")],
        "completed",
        ["approve first by clerk", "approve second by clerk", "approve third by clerk"]
        + ["result ['first', 'second', 'third']"],
    ),
]

REPLAY_SCENARIOS = [
    Scenario(
        "recorded_errors",
        workflows.DeclinedFlow,
        [PARKED, APPROVE],
        "completed",
        ["decline expired", "result [('coupon expired', 7), ('card expired', 54)]"],
    ),
    Scenario(
        "item",
        workflows.ItemFlow,
        [PARKED, edit_order(note="one"), Upgrade("edited"), APPROVE, edit_order(note="two", total=500)]
        + [Upgrade("edited_twice"), confirm_part("a"), edit_order(note="three"), Upgrade("edited_last"), APPROVE],
        "completed",
        ["fee 10", "reserve stock", "result [(11, ''), (111, 'one'), (500, 'two'), 'reserve stock']"],
    ),
    Scenario(
        "run_as",
        workflows.ActorFlow,
        [ACTIVITY_PENDING, PARKED, APPROVE],
        "completed",
        ["sign as clerk", "charge card as clerk", "countersign as clerk", "archive"],
    ),
    Scenario(
        "started_after_patch",
        workflows.PatchedFlow,
        [PARKED, APPROVE],
        "completed",
        ["fraud-check", "charge card", "result True"],
    ),
    Scenario(
        "started_before_patch",
        workflows.PatchedFlow,
        [PARKED, APPROVE],
        "completed",
        ["charge card", "result False"],
        is_patch_deployed=False,
    ),
]

WEDNESDAY = SHUTDOWN_AT + timedelta(days=2)

TIMER_SCENARIOS = [
    Scenario("sleep", workflows.SleepFlow, [PARKED], "completed", ["before clerk", "after clerk on Wed"]),
    Scenario(
        "expired_sleep",
        workflows.SleepFlow,
        [edit_order(), Upgrade("overdue", Progress.NOTHING), Upgrade("second_sleep")],
        "completed",
        ["before clerk", "after clerk on Tue"],
        age=timedelta(days=1),
    ),
    Scenario(
        "timers",
        workflows.TimerFlow,
        [Upgrade("no_date"), edit_order(due_at=WEDNESDAY), Upgrade("rescheduling", Progress.NOTHING), Upgrade("dated")],
        "failed",
        ["remind on Tue", "due on Wed", "remind on Thu", "expire on Fri"],
    ),
    Scenario(
        "repeating_timer",
        workflows.TimerFlow,
        [Upgrade("overdue", Progress.NOTHING), Upgrade("fired_once")],
        "failed",
        ["remind on Mon", "remind on Wed", "expire on Thu"],
        age=timedelta(days=1),
    ),
    Scenario(
        "repeating_dated_timer",
        workflows.OverdueFlow,
        # Saving the row with an unchanged due_at must not restart the timer.
        [Upgrade("fired_once"), edit_order(note="edited")],
        "failed",
        ["remind on Mon", "remind on Wed"],
        order_fields={"due_at": SHUTDOWN_AT - timedelta(hours=1, microseconds=123_457)},
        age=timedelta(days=1),
    ),
]

READ_SCENARIOS = [
    # The first replay keeps the stored self.item, and records a count that differs from the recorded calls' argument.
    Scenario(
        "reads",
        workflows.ReadFlow,
        [add_part("a"), edit_order(total=99), PARKED, APPROVE, add_part("b"), APPROVE],
        "completed",
        ["quote 0", "email quote 0", "result total=10 part_count=2"],
        order_fields={"total": 10},
        upgraded_effects=["quote 0", "email quote 0", "result total=10 part_count=1"],
    )
]

CASES = list(
    expand_scenarios(
        CHECKOUT_SCENARIOS
        + FAILURE_SCENARIOS
        + JOIN_SCENARIOS
        + GROUP_AND_SCOPE_SCENARIOS
        + EVENT_SCENARIOS
        + REPLAY_SCENARIOS
        + TIMER_SCENARIOS
        + READ_SCENARIOS
    )
)
