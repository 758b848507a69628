"""Deals the faults out to stories by the seed, plays several at once, and prints what came of them."""

import logging
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from tests.launcher.jobs import rig

from .command import BUGS
from .story import Story

_AT_ONCE = 5
_FAULTS = ("drop_link", "link_down", "freeze_watcher", "api_outage")
_LOSSES = ("reboot", "repair", "preempt_aborting", "preempt_saving", "preempt_vanishing")
_LONG = [["launch", "go_on+long_link_down", "finish"], ["launch", "go_on+long_freeze", "cancel"]]

# `*` adds up to two of _FAULTS, and `?` exactly one. LOSS is one of _LOSSES. `run` has --restart in these:
_RESTARTING = (
    "launch* LOSS* !LOSS* finish*",
    "launch* !LOSS* go_on? cancel*",
    "launch+rival* LOSS+rival* hang_up* fail*",
    "launch* LOSS* !terminate*",
    "launch* reboot* !cancel*",
    "launch* LOSS* kill_watcher* cancel*",
)
_OTHERS = (
    "launch* !hang_up* go_on+rival* terminate*",
    "launch* !cancel*",
    "launch+rival go_on? queue_rival* finish*",
    "launch* go_on? fail* !kill_watcher",
    "launch* kill_watcher* reboot*",
    "launch* go_on? preempt_vanishing*",
)


def holds(seed, rounds, folder):
    """Return whether every rule held. More than one round adds the long faults."""
    plans = [(steps, True) for steps in _LONG * (rounds > 1)] + list(_deal(seed, rounds))
    began = time.monotonic()
    stories = _play(seed, folder, [(f"job{n}", *plan, "") for n, plan in enumerate(plans)])
    traces = sum((each.traces for each in stories), Counter())
    print("launched jobs, with traces of;", ", ".join(f"{name}: {n}" for name, n in sorted(traces.items())))
    planned = {name for steps, _ in plans for step in steps for name in step.lstrip("!").split("+")}
    for name in planned - traces.keys():
        print(f"{name} had no visible effect.")
    for story in stories:
        for rule, example in story.truth.violations.items():
            print(f"{rule} in {story.name} ({' '.join(story.steps)}): {example}")
    violations = sum(len(each.truth.violations) for each in stories)
    print(
        f"{len(stories)} launched jobs, {sum(len(each.truth.programs) for each in stories)} starts, "
        f"{sum(each.lines_checked for each in stories):,} lines, "
        f"{time.monotonic() - began:.0f} s: {violations} violations"
    )
    return not violations and planned <= traces.keys()


def catches(bugs, seed, folder):
    stories = _play(seed, folder, [(bug.replace("_", "-"), BUGS[bug][2], True, bug) for bug in bugs])
    caught = []
    for bug, story in zip(bugs, stories, strict=True):
        rule, found = BUGS[bug][1], story.truth.violations
        caught.append(rule in found)
        print(f"Planted {bug}: {'caught' if rule in found else 'NOT caught'} by {rule}; {list(found)}")
    return all(caught)


def _deal(seed, rounds):
    """Yield each story's steps, and whether it restarts. Every round has every kind of fault."""
    choose = random.Random(seed)

    def shuffled(cards):
        while True:
            yield from choose.sample(cards, len(cards))

    faults, losses = shuffled(_FAULTS), shuffled(_LOSSES)

    def fill(step):
        count = {"*": choose.randint(0, 2), "?": 1}.get(step[-1], 0)
        step = step.replace("LOSS", next(losses)) if "LOSS" in step else step
        return "+".join([step.rstrip("*?"), *dict.fromkeys(next(faults) for _ in range(count))])

    for outline in (_RESTARTING + _OTHERS) * rounds:
        yield [fill(step) for step in outline.split()], outline in _RESTARTING


def _play(seed, folder, plans):
    logging.disable()  # the service is in this process, and would report each outage
    free = SimpleQueue()
    for addresses in _ADDRESSES:
        free.put(addresses)

    def play(plan):
        (name, steps, restart, bug), addresses = plan, free.get()
        place = {"cluster": cluster, "addresses": addresses, "folder": folder.resolve() / "launched" / name}
        try:
            return Story(name, steps, seed=seed, restart=restart, bug=bug, **place).play()
        finally:
            cluster.cloud.delete(rig.node_name(name))
            free.put(addresses)

    with rig.Cluster(folder) as cluster, ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(play, plans))


_ADDRESSES = [[rig.A, rig.B, rig.C], *(rig.claim_addresses() for _ in range(_AT_ONCE - 1))]
