from tests.apps.commands_app.dynamic_modules import build_workflow_source

SPECIAL_CHARACTER_STATES = """
note = State(initial=True, label='Say "hi"; <b>\\\\N &amp;\\n%%')
end = Success()
go = Event(note, end, label="a: b --> c")
"""


def test_mermaid_shows_events_bodies_and_timers(run_command):
    lines = [line.strip() for line in run_command("graph", "billingflow").stdout.splitlines()]

    assert lines[:12] == [
        "stateDiagram-v2",
        'state "Draft" as w0s0',
        'state "Approving" as w0s1',
        'state "Paid" as w0s2',
        'state "Void" as w0s3',
        "[*] --> w0s0",
        "w0s0 --> w0s1: Submit",
        "w0s1 --> w0s2: approve()",
        "w0s0 --> w0s3: lapse (timer)",
        "w0s2 --> [*]",
        "w0s3 --> [*]",
        "classDef succeeded fill:#d4edda,color:#000",
    ]


def test_dot_shows_events_bodies_and_timers(run_command):
    out = run_command("graph", "BillingFlow", "--format", " DOT").stdout

    assert [line.strip() for line in out.splitlines() if "->" in line] == [
        "w0start -> w0s0",
        'w0s0 -> w0s1 [label="Submit"]',
        'w0s1 -> w0s2 [label="approve()", style=bold]',
        'w0s0 -> w0s3 [label="lapse (timer)", style=dashed]',
    ]


def test_labels_are_escaped(run_command, load_module):
    load_module(build_workflow_source(SPECIAL_CHARACTER_STATES))

    mermaid, dot = (
        run_command("graph", "commands_app.Flow").stdout,
        run_command("graph", "commands_app.Flow", "--format=dot").stdout,
    )

    assert 'state "Say #34;hi#34;#59; #60;b#62;#92;N #38;amp#59;#10;#37;#37;" as w0s0' in mermaid
    assert "w0s0 --> w0s1: a#58; b #45;#45;#62; c" in mermaid
    assert r'w0s0 [label="Say \"hi\"; <b>\\N &amp;amp;\n%%"]' in dot


def test_all_workflows_are_rendered_by_default(run_command):
    out = run_command("graph").stdout

    assert all(f'state "commands_app.{name}Flow" as w' in out for name in ("SignOff", "Billing"))


def test_invalid_name_or_format_reports_expected_values(run_command):
    assert "Did you mean commands_app.BillingFlow?" in run_command("graph", "BillngFlow").stderr
    assert "must be mermaid or dot" in run_command("graph", "--format", "svg").stderr
