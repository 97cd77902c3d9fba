"""Generates valid bodies from a seed. The variable ``value`` accumulates everything that a body observes."""

from dataclasses import dataclass, replace
from itertools import count
from random import Random

from tests.integration.differential.programs import Program, Statement

MAX_DEPTH = 3
LINES = "self.item.lines"
READS = (
    f"{LINES}.count()",
    f"{LINES}.filter(price__gt=20).exists()",
    f'{LINES}.aggregate(total=Sum("price", default=0))["total"]',
    f'sum({LINES}.values_list("price", flat=True))',
    f'getattr({LINES}.order_by("-price", "pk").first(), "price", 0)',
    f"{LINES}.filter(price__lt=value % 50).count()",
    f'sum(each.product.price for each in {LINES}.select_related("product"))',
    f"sum(each.product.stock for each in {LINES}.all()[:2])",
    f'sum(each.product.price for each in {LINES}.prefetch_related("product"))',
    f"sum(each.price for each in {LINES}.iterator(chunk_size=2))",
    "Product.objects.get(pk=value % 3 + 1).price",
    'Product.objects.only("stock").get(pk=2).price',
    "Product.objects.select_for_update().get(pk=1).stock",
    "Product.objects.in_bulk([1, 3])[3].price",
    'Product.objects.annotate(line_count=Count("lines")).get(pk=1).line_count',
    'Product.objects.filter(pk__in=Line.objects.values("product")).aggregate(top=Max("price", default=0))["top"]',
    "Order.objects.get(pk=self.item.pk).total",
    'sum(each.price for each in Line.objects.raw("SELECT * FROM differential_app_line WHERE price > %s", [10]))',
    'fetch_scalar("SELECT SUM(price) FROM differential_app_product WHERE id <= %s", value % 3 + 1)',
)
ITEM_READS = ("self.item.total", "self.item.quantity", "self.item.product.price")
CLOCK_READS = ("(timezone.now() - START_TIME).seconds // 60", "timezone.localdate().day")
# Each name has a method ``generate_<name>``.
WEIGHTS = {
    "read": 14,
    "item_read": 6,
    "clock_read": 3,
    "row_read": 8,
    "queried_row": 3,
    "returned_row": 4,
    "row_write": 6,
    "refresh": 2,
    "assignment": 5,
    "item_save": 3,
    "step": 8,
    "wait": 16,
    "enqueue": 1,
    "add_undo": 2,
    "failure": 2,
    "jump": 1,
    "branch": 4,
    "loop": 5,
    "join": 6,
    "group": 3,
    "background": 2,
    "scope": 5,
    "try_except": 2,
    "try_finally": 4,
}
COMPOUND_KINDS = {"branch", "loop", "join", "background", "scope", "try_except", "try_finally"}


@dataclass
class Context:
    """What is valid at one location of a body. Each block has its own copy."""

    depth: int = 0
    saga: str = ""  # the innermost scope of this task
    rows: tuple = ()  # variables with rows that this task can modify
    readable_rows: tuple = ()
    is_task: bool = False
    has_line: bool = False  # the task is started once for each ``line``
    is_loop: bool = False
    is_cleanup: bool = False
    is_concurrent: bool = False  # another task can be running
    can_raise: bool = True  # false where an exception would skip the await of a handle
    can_jump: bool = True

    def nest(self, **changes):
        return replace(self, depth=self.depth + 1, **changes)


def generate_program(seed, excluded_kinds=()):
    generator = Generator(seed, excluded_kinds)
    context, statements = Context(), []
    while generator.budget > 0:
        statements.append(generator.generate_statement(context))
    return Program(seed, tuple(statements))


class Generator:
    """Each ``generate_<kind>`` method returns the parts of a statement, or a false value if the kind is invalid."""

    def __init__(self, seed, excluded_kinds):
        self.random = Random(seed)
        self.excluded_kinds = excluded_kinds
        self.budget = self.choose(6, 10, 14, 20)
        self.numbers = count(1)

    def choose(self, *choices):
        return self.random.choice(choices)

    def create_name(self, prefix):
        return f"{prefix}_{next(self.numbers)}"

    def generate_block(self, context):
        return tuple(self.generate_statement(context) for _ in range(self.choose(1, 2, 3, 4) if self.budget > 0 else 1))

    def generate_statement(self, context):
        self.budget -= 1
        can_nest = context.depth < MAX_DEPTH and self.budget > 0
        while True:
            [kind] = self.random.choices(list(WEIGHTS), WEIGHTS.values())
            is_allowed = kind not in self.excluded_kinds and (can_nest or kind not in COMPOUND_KINDS)
            if is_allowed and (parts := getattr(self, f"generate_{kind}")(context)):
                return Statement(tuple(parts))

    # Expressions

    def format_step(self, function, *arguments):
        name = self.create_name("step")
        return f'once("{name}", {function}, "{name}", {", ".join(arguments)})'

    def format_activity(self, function, *arguments):
        return f'{function}("{self.create_name("activity")}", {", ".join(arguments)})'

    def format_duration(self, context):
        # The contract does not order jobs that are due at the same time, so the microseconds make each unique.
        microseconds = f"{self.random.randrange(10**6)}{' + line.pk' * context.has_line}"
        return f"timedelta(minutes={self.choose(5, 10, 20)}, microseconds={microseconds})"

    def format_undo(self, context):
        # The contract does not order the undo activities of concurrent tasks.
        function = self.choose("undo_in_function", "undo_in_function" if context.is_concurrent else "undo_in_activity")
        return f'partial({function}, "{self.create_name("undo")}")'

    def format_leg(self, context, work):
        label = self.create_name("leg")
        if context.saga and not context.is_cleanup:
            return f'{context.saga}.run("{label}", {work}, undo={self.format_undo(context)})'
        return f'run("{label}", {work})'

    def choose_row_field(self, context):
        if context.rows and (context.is_task or self.choose(True, False)):
            return self.choose(*context.rows), self.choose("price", "stock")
        return None if context.is_task else ("self.item", self.choose("total", "quantity"))

    def choose_activity(self, context):
        if (target := self.choose_row_field(context)) and self.choose(True, False, False):
            return self.format_activity("save_in_activity", target[0], f'"{target[1]}"')
        functions = ["call_service"] * 5 + ["update_rows_in_activity"] * 3
        return self.format_activity(self.choose(*functions, *["call_failing_service"] * context.can_raise), "value")

    def choose_handle(self, context):
        match "activity" if context.is_cleanup else self.choose(*["activity"] * 3, "sleep", "event", "function"):
            case "activity":
                return self.format_leg(context, self.choose_activity(context))
            case "sleep":
                return f"sleep({self.format_duration(context)})"
            case "event":
                return "wait_for(self.notify)"
        function = self.choose("log_effect", "update_rows")
        return self.format_leg(context, f'partial({function}, "{self.create_name("function")}", value)')

    def choose_condition(self, context):
        return f"(value + {self.choose('1', *READS, *ITEM_READS * 3)}) % 2"

    def define_task(self, context, parameters="value"):
        """Returns the name of a new task function, and the parts of its definition."""
        name = self.create_name("task")
        inner = context.nest(saga="", rows=(), is_task=True, is_loop=False, is_concurrent=True, can_jump=True)
        block = (*self.generate_block(inner), Statement(self.generate_wait(inner)), *self.generate_block(inner))
        return name, [f"async def {name}({parameters}):", (*block, Statement(("return value",)))]

    # Simple statements

    def generate_read(self, context):
        return [f"value += {self.choose(*READS)}"]

    def generate_item_read(self, context):
        return [f"value += {self.choose(*ITEM_READS)}"]

    def generate_clock_read(self, context):
        return [f"value += {self.choose(*CLOCK_READS)}"]

    def generate_row_read(self, context):
        return context.readable_rows and [f"value += {self.choose(*context.readable_rows)}.price"]

    def bind_row(self, context, prefix, expression, is_writable=True):
        name = self.create_name(prefix)
        context.rows += (name,) * is_writable
        context.readable_rows += (name,)
        return [f"{name} = {expression}"]

    def generate_queried_row(self, context):
        return self.bind_row(context, "queried", f"Product.objects.get(pk={self.choose(1, 2, 3)})")

    def generate_returned_row(self, context):
        key = str(self.choose(1, 2, 3))
        match self.choose("get", "create", "activity", "child"):
            case "get":
                expression = f'once("{self.create_name("step")}", Product.objects.get, pk={key})'
            case "create":
                expression = self.format_step("create_product", "value")
            case "child" if context.can_raise and not context.is_cleanup:
                leg = self.format_leg(context, self.format_step("create_approval", "value"))
                return self.bind_row(context, "child", f"await {leg}", is_writable=False)
            case _:
                expression = f"await {self.format_activity('fetch_product', key)}"
        return self.bind_row(context, "returned", expression)

    def generate_row_write(self, context):
        if not context.rows:
            return None
        row, field = self.choose(*context.rows), self.choose("price", "stock")
        assignment, save = f"{row}.{field} += 2", f'once("{self.create_name("step")}", {row}.save)'
        save_in_step = self.format_step("increment_and_save", row, f'"{field}"')
        return self.choose([assignment], [assignment, save], [save], [save_in_step])

    def generate_refresh(self, context):
        target = self.choose_row_field(context)
        return target and [f"{target[0]}.refresh_from_db()", f"value += {'.'.join(target)}"]

    def generate_assignment(self, context):
        if context.is_task:
            return None
        field = self.choose("total", "quantity")
        match self.choose("increment", "increment", "increment", "relation", "expression", "step"):
            case "increment":
                return [f"self.item.{field} += value % 7 + 1"]
            case "relation":
                return ["self.item.product_id = self.item.product_id % 3 + 1"]
            case "expression":
                return [
                    f'self.item.{field} = F("{field}") + 1',
                    f"await {self.format_activity('call_service', 'value')}",
                ]
        return [self.format_step("increment_and_save", "self.item", f'"{field}"')]

    def generate_item_save(self, context):
        return not context.is_task and [*self.choose([], ["self.item.total += 1"]), "self.item.save()"]

    def generate_step(self, context):
        match self.choose("log", "log", "update", "create"):
            case "log":
                return [self.format_step("log_effect", "value", self.choose("self.item", *context.readable_rows))]
            case "update":
                return [self.format_step("update_rows", "value")]
        return [f"value += {self.format_step('create_line', 'self.item', 'value')}"]

    def generate_wait(self, context):
        handle = self.choose(self.choose_activity(context), *[self.choose_handle(context)] * 2)
        if handle.startswith("wait_for"):
            return (f'value += (await {handle})["amount"]',)
        return (f"await {handle}" if handle.startswith("sleep") else f"value += await {handle}",)

    def generate_enqueue(self, context):
        return [f"{self.format_activity('call_service', 'value')}.enqueue()"]

    def generate_add_undo(self, context):
        is_valid = context.saga and not context.is_cleanup
        return is_valid and [f'{context.saga}.add_undo("{self.create_name("leg")}", {self.format_undo(context)})']

    def generate_failure(self, context):
        failure = self.choose('raise WorkflowError("declined")', self.format_step("write_and_fail", "value"))
        return context.can_raise and context.depth and [f"if {self.choose_condition(context)}:", f"    {failure}"]

    def generate_jump(self, context):
        jump = "break" if context.is_loop else "return value" if context.is_task else "return self.done"
        return context.can_jump and context.depth and [f"if {self.choose_condition(context)}:", f"    {jump}"]

    # Compound statements

    def generate_branch(self, context):
        condition = self.choose_condition(context)
        return [f"if {condition}:", self.generate_block(context.nest()), "else:", self.generate_block(context.nest())]

    def generate_loop(self, context):
        inner, name = context.nest(is_loop=True), self.create_name("each")
        match self.choose("range", "queryset", "queryset", "poll", "deadline"):
            case "queryset":
                inner.readable_rows += (name,)
                header = [f"for {name} in {LINES}.all()[:3]:", f"    value += {name}.price"]
            case "poll":
                header = ["for _ in range(3):", f"    if not {LINES}.filter(price__gt=25).exists():", "        break"]
            case "deadline" if not context.is_cleanup:
                header = [
                    f"{name} = timezone.now() + timedelta(minutes=12)",
                    f"while timezone.now() < {name}:",
                    f"    await sleep({self.format_duration(context)})",
                ]
            case _:
                header = ["for _ in range(2):"]
        return [*header, self.generate_block(inner)]

    def generate_join(self, context):
        if context.is_cleanup:
            return None
        kind = self.choose("all", "all", "any", "any", "quorum", "each", "first")
        if kind == "each":
            name, parts = self.define_task(replace(context, has_line=True), "value, line")
            calls = f"[{name}(value + line.price, line) for line in {LINES}.all()[:2]]"
            return [*parts, f"value += sum(await when_all({calls}))"]
        # The contract does not say when the undos of a task that failed in a race are executed.
        inner = replace(context, can_raise=context.can_raise and kind == "all", is_concurrent=True)
        parts, handles = [], []
        for _ in range(3 if kind == "quorum" else 2):
            if self.choose(True, False, False):
                name, definition = self.define_task(inner)
                parts += definition
                handles.append(f"start_task({name}(value))")
            else:
                handles.append(self.choose_handle(inner))
        name = self.create_name("handles")
        parts.append(f"{name} = [{', '.join(handles)}]")
        timeout = (
            f", timeout={self.format_duration(context)}"
            if context.can_raise and self.choose(True, False, False)
            else ""
        )
        match kind:
            case "all":
                return [*parts, f"value += len(repr(await when_all({name}{timeout})))"]
            case "any":
                return [*parts, f"value += {name}.index(await when_any({name}{timeout}))"]
            case "quorum":
                return [*parts, f"value += {name}.index((await when(2, {name}{timeout}))[1])"]
        return [*parts, f"value += {name}.index(await first_finished({name}))", f"await when_all({name})"]

    def generate_group(self, context):
        if not context.saga or context.is_cleanup:
            return None
        function = f'partial(call_service, "{self.create_name("activity")}", value)'
        options = f"undo={self.format_undo(context)}, concurrency={self.choose(1, 2, None)}"
        items = f'{LINES}.values_list("price", flat=True)[:3]'
        return [f'value += sum(await {context.saga}.map("{self.create_name("map")}", {function}, {items}, {options}))']

    def generate_background(self, context):
        if context.is_cleanup:
            return None
        task, parts = self.define_task(context)
        name = self.create_name("handle")
        block = self.generate_block(context.nest(is_concurrent=True, can_raise=False, can_jump=False))
        return [*parts, f"{name} = start_task({task}(value))", "if True:", block, f"value += await {name}"]

    def generate_scope(self, context):
        if context.is_cleanup:
            return None
        name = self.create_name("saga")
        inner = context.nest(saga=name)
        block = (Statement(self.generate_wait(inner)), *self.generate_block(inner))
        keep = "keep=True" if not context.saga and not context.is_task and self.choose(True, False) else ""
        ending = (Statement((f"{name}.complete({keep})",)),) * self.choose(0, 1)
        return [f"async with begin_saga() as {name}:", block + ending]

    def generate_try_except(self, context):
        block = self.generate_block(context.nest(can_raise=True))
        handler = (Statement(("value += len(type(error).__name__)",)), *self.generate_block(context.nest()))
        return [
            "try:",
            block,
            f"except {self.choose('WorkflowError', 'WorkflowError', 'Exception')} as error:",
            handler,
        ]

    def generate_try_finally(self, context):
        inner = context.nest()
        block = (*self.generate_block(inner), Statement(self.generate_wait(inner)))
        cleanup = self.generate_block(context.nest(is_cleanup=True, can_raise=False, can_jump=False))
        return ["try:", block, "finally:", (*cleanup, Statement((self.format_step("log_effect", "value"),)))]
