"""A step that moves below another backward passes the statements between them."""

import pytest

from gradsan.edits.crossings import unchecked_crossing
from gradsan.edits.holders.project import ModuleCalls, Project
from gradsan.model.findings import Edit

LOOP = """\
for step in range(100):
    score = critic(maker(noise()))
    critic_loss = score.square().mean()
    critic_loss.backward(retain_graph=True)
    critic_opt.step()
    {between}
    maker_loss = -score.mean() * scale
    maker_loss.backward()

def warmed_up(step):
    return 1 if step < 1000 else critic.weight.norm().item()

def scale_at(step):
    return warmed_up(step)

def halved(score):
    return score.detach() / 2
"""


@pytest.mark.parametrize(
    ("between", "may_notice"),
    [
        ("maker_opt.zero_grad()", False),
        ("scale = score.detach().abs().mean()", False),
        ("losses.append(critic_loss.item())", False),
        ("if step % 50 == 0: print(step, critic_loss.item())", False),
        ("norms.append(critic.weight.norm().item())", True),
        ("history.append(temperature.item())", True),
        ("if step > 1000: evaluate(critic)", True),
        ("if step > 1000: maker_opt.step()", True),
        ("save(critic)", True),
        ("scale = halved(score)", False),
        ("scale = scale_at(step)", True),
        ("critic_scheduler.step()", True),
    ],
)
def test_what_the_step_passes(project, between, may_notice):
    file = project.write("main.py", LOOP.format(between=between))
    step, backward = "    critic_opt.step()", "    maker_loss.backward()"
    moved = [Edit(file, 5, (step,), ()), Edit(file, 8, (backward,), (backward, step))]
    doubt = unchecked_crossing(moved, Project([file]))
    assert ("main.py:6" in doubt, bool(doubt)) == (may_notice, may_notice)


@pytest.mark.parametrize("is_optimizer", [False, True])
def test_a_trial_tells_whose_step_it_is(project, is_optimizer):
    file = project.write("main.py", "first.step()\nother_opt.step()\n")
    moved = [
        Edit(file, 1, ("first.step()",), ()),
        Edit(file, 2, ("other_opt.step()",), ("other_opt.step()", "first.step()")),
    ]
    seen = ModuleCalls(steps=frozenset([(file, 2, len("other_opt.step()"))] * is_optimizer))
    assert bool(unchecked_crossing(moved, Project([file], seen))) != is_optimizer


@pytest.mark.parametrize("gap", ["", "    # the critic learns first"])
def test_a_statement_may_arrive_above_a_line_without_code(project, gap):
    first, second = "    first.backward()", "    second.backward()"
    file = project.write("main.py", "\n".join(["def learn():", "    evaluate()", gap, first, second, ""]))
    moved = [Edit(file, 2, ("    evaluate()",), ("    evaluate()", second)), Edit(file, 5, (second,), ())]
    assert unchecked_crossing(moved, Project([file])) == ""


def test_an_update_by_an_imported_helper_is_compared(project):
    first, second = "update(critic_opt, critic_loss)", "update(actor_opt, actor_loss)"
    file = project.write("main.py", f"from utils import update\n{first}\n{second}\n")
    moved = [Edit(file, 2, (first,), (second, first)), Edit(file, 3, (second,), ())]
    assert unchecked_crossing(moved, Project([file]))
    assert not unchecked_crossing(moved, Project([file]), ["update"])
