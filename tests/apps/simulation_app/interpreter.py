"""A body that interprets any plan, and logs the result of each statement."""

from datetime import timedelta
from functools import partial

import sagas
from sagas import JoinError, Losers, WorkflowError, once
from tests.apps.simulation_app import effects
from tests.apps.simulation_app.external_state import current_state
from tests.apps.simulation_app.plans import (
    ActivityCall,
    Await,
    Child,
    Function,
    Group,
    Join,
    ManualChild,
    Raise,
    Scope,
    Sleep,
    Task,
)


def log_once(kind, name, detail=""):
    first = once(f"{kind} {name}", effects.write_fact, kind, name, detail)
    assert first == detail, f"{name} returned {first!r} on the first pass and {detail!r} on replay"


def describe_error(error):
    inner = f"({' '.join(map(describe_error, error.errors))})" if isinstance(error, JoinError) else ""
    return type(error).__name__ + inner


async def run_body(name, body, saga=None):
    log_once("begin", name)
    try:
        await run_block(body, saga)
    except WorkflowError as error:
        log_once("end", name, describe_error(error))
        raise
    log_once("end", name, "ok")
    return name


async def run_block(body, saga):
    for statement in body:
        log_once("begin", statement.name)
        handles = None
        if isinstance(statement, Join):
            handles = [start_work(work, saga) for work in statement.works]
            await run_block(statement.before_join, saga)
            log_once("wait", statement.name)
        try:
            results = await run_statement(statement, saga, handles)
        except WorkflowError as error:
            log_once("end", statement.name, describe_error(error))
            if not statement.caught:
                raise
        else:
            log_once("end", statement.name, " ".join(["ok", *results]))


async def run_statement(statement, saga, handles):
    match statement:
        case Raise():
            raise effects.Rejected(statement.name)
        case Await(work):
            return get_result_names([work], [await start_work(work, saga)])
        case Join():
            return await await_join(statement, handles)
        case Group():
            return get_result_names(statement.works, await create_group(statement, saga))
        case Scope(body, ending):
            async with sagas.begin_saga() as inner:
                await run_block(body, inner)
                log_once("close", statement.name)
                if ending != "leave":
                    inner.complete(keep=ending == "keep")
            return []


def get_result_names(works, results):
    return [
        work.name if isinstance(work, Sleep) else effects.get_name(result)
        for work, result in zip(works, results, strict=True)
    ]


async def await_join(statement, handles):
    timeout = statement.timeout and timedelta(minutes=statement.timeout)
    if statement.kind == "all":
        return get_result_names(statement.works, await sagas.when_all(handles, timeout=timeout))
    losers = Losers.CANCEL if statement.cancels_losers else Losers.CONTINUE
    if statement.kind == "first":
        chosen = [await sagas.first_finished(*handles)]
    elif statement.required_count == 1:
        chosen = [await sagas.when_any(*handles, losers=losers, timeout=timeout)]
    else:
        chosen = await sagas.when(statement.required_count, handles, losers=losers, timeout=timeout)
    works = [statement.works[handles.index(handle)] for handle in chosen]
    log_once("chose", statement.name, " ".join(work.name for work in works))
    return get_result_names(
        works, [await chosen[0]] if statement.kind == "first" else [handle.result for handle in chosen]
    )


def create_group(statement, saga):
    prepared = {work.name: prepare_work(work) for work in statement.works}
    limits = {"concurrency": statement.concurrency, "fail_fast": statement.fail_fast}
    if statement.is_map:
        undo = statement.works[0].undo
        return saga.map(statement.name, prepared.get, list(prepared), undo=build_undo(undo, None), **limits)
    branches = [
        sagas.branch(work.name, prepared[work.name], build_undo(work.undo, work.name)) for work in statement.works
    ]
    return saga.parallel(*branches, **limits)


def start_work(work, saga):
    log_once("start", work.name)
    match work:
        case Sleep(minutes):
            return sagas.sleep(timedelta(minutes=minutes))
        case Task():
            return sagas.start_task(run_task(work.name, saga if work.uses_caller_saga else None))
    if saga is None:
        return sagas.run(work.name, prepare_work(work))
    return saga.run(work.name, prepare_work(work), undo=build_undo(work.undo, work.name))


async def run_task(name, saga):
    return await run_body(name, current_state.get().parts[name].body, saga)


def prepare_work(work):
    match work:
        case Function():
            return partial(effects.write_effect, work.name)
        case ActivityCall():
            return effects.call_service(work.name)
        case ManualChild() | Child():
            return once(f"make {work.name}", effects.create_row, work.name)


def build_undo(undo, name):
    """The branches of a map share one undo, so ``name`` is None and the undo identifies the branch by its result."""
    if not undo:
        return None
    return partial(effects.undo_function if "function" in undo else effects.undo_activity, name)
