"""A register's life at random, among people whose true identity the test knows."""

import random
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from applicants import (
    ENROLLED_PEOPLE,
    SEARCH,
    admit,
    application,
    covered,
    enrol_population,
    save_marks,
    shown_pairs,
    together,
)
from helpers import killed

import gpuiris
from gpuiris.linkage.admission.casefile import NO_LONGER_HELD

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.usefixtures("small_calibration"),
]

PEOPLE = [*range(3), *range(50, 58)]  # the first three are enrolled from the start
LOOKALIKES = {50: 0, 51: 52, 53: 1}  # each one's right eye is like that of another person
BYSTANDERS = {f"P{n}" for n in range(6, ENROLLED_PEOPLE)}
NAMES = ["P0", "P20", *(f"name {n}" for n in range(14))]


def claim_of(record_id):
    """A person and the name that they applied under. Ids start with both."""
    name, person, *_ = record_id.split("-")
    return int(person), name


def pair_of(row):
    return frozenset([claim_of(row["id_a"]), claim_of(row["id_b"])])


class Registry:
    """`cleared` holds the pairs of claims that any reviewer has ever marked different."""

    def __init__(self, seed):
        self.random, self.outcomes = random.Random(seed), set()
        self.sent, self.cleared = [], set()
        self.count = 0
        enrol_population()
        gpuiris.dedup("g", "run-0", threshold=SEARCH["threshold"])
        self.run = "run-0"

    def next_number(self):
        self.count += 1
        return self.count

    def perhaps_killed(self, action):
        if self.random.random() < 0.25 and killed(action, self.random.randrange(60)):
            self.outcomes.add("killed")
        return action()

    def identities(self):
        """The claims that are enrolled under each name."""
        labels, claims = gpuiris.Gallery("g").labels(), defaultdict(set)
        for record_id, name in zip(labels.ids.tolist(), labels.subjects.tolist(), strict=True):
            if record_id:
                claims[name.decode()].add(claim_of(record_id.decode()))
        return claims

    def captures(self, person, name):
        tag = f"{name}-{person}-{self.next_number()}"
        return application(name, person, LOOKALIKES.get(person), self.random.randint(1, 3), tag)

    def apply(self):
        batch = []
        for name in self.random.sample(NAMES, 3):
            captures = self.captures(self.random.choice(PEOPLE), name)
            if self.random.random() < 0.2:
                captures = covered(captures)
            elif self.random.random() < 0.15:
                for bits in ("codes", "masks"):
                    captures[bits] = np.roll(captures[bits], 64, axis=-1)
            batch.append(captures)
        self.sent += batch
        self.perhaps_killed(lambda: admit(*batch))

    def apply_again(self):
        """Someone comes back under the name that they used before."""
        if self.sent:
            self.sent.append(self.captures(*claim_of(self.random.choice(self.sent)["ids"][0])))
            admit(self.sent[-1])

    def some_applications(self):
        by_name = {each["subjects"][0]: each for each in self.random.choices(self.sent, k=4)}
        return list(by_name.values())

    def repeat(self):
        if self.sent:
            batch, held = self.some_applications(), gpuiris.info("g")["held"]
            self.perhaps_killed(lambda: admit(*batch))
            assert gpuiris.info("g")["held"] <= held

    def review(self, careless_share=0.1, share=0.6):
        rows = []
        for row in shown_pairs():
            truth = "same" if claim_of(row["id_a"])[0] == claim_of(row["id_b"])[0] else "different"
            if self.random.random() < careless_share:
                mark = self.random.choice(["different", "same", "unsure", "undo"])
                rows.append(row | {"mark": mark, "reviewer": "careless"})
            elif self.random.random() < share:
                rows += [row | {"mark": mark, "reviewer": "ana"} for mark in ("reset", truth)]
        self.cleared |= {pair_of(row) for row in rows if row["mark"] == "different"}
        sheet = save_marks("marks.csv", rows)
        if self.perhaps_killed(lambda: gpuiris.decide("g", sheet)).enrolled:
            self.outcomes.add("cleared")
        # Whoever is still held for a match has a pair that nobody has cleared.
        open_pairs = [row for row in shown_pairs() if row["mark"] != "different"]
        in_open_pairs = {row[side] for row in open_pairs for side in ("subject_a", "subject_b")}
        for case in gpuiris.cases("g").cases:
            assert case["reason"] != NO_LONGER_HELD.decode()
            assert case["candidate"] in ("", "[erased]") or case["subject"] in in_open_pairs

    def some_name(self):
        return self.random.choice([name for name in self.identities() if name not in BYSTANDERS])

    def rename(self):
        labels, name = gpuiris.Gallery("g").labels(), self.some_name()
        new = f"renamed {self.next_number()}"
        lines = [f"{each.decode()},{new}" for each in labels.ids[labels.subjects == name.encode()]]
        Path("fix.csv").write_text("\n".join(["id,subject", *lines]))
        gpuiris.relabel("g", "fix.csv")

    def erase(self):
        name = self.some_name()
        (claim,) = self.identities()[name]
        killed(lambda: gpuiris.remove("g", subject=name), self.random.randrange(120))
        if name not in self.identities():
            self.outcomes.add("erased")
            for each in self.sent:
                if claim_of(each["ids"][0]) == claim:
                    admit(each)
            assert {claim} not in self.identities().values()

    def nightly_run(self):
        """It finds no duplicate that `admit` let through, unless a reviewer once cleared it."""
        earlier, self.run = self.run, f"run-{self.next_number()}"
        for row in gpuiris.dedup("g", self.run, since=earlier, evasion=True).duplicates:
            assert pair_of(row) in self.cleared, row

    def nobody_has_two_identities(self):
        identities = self.identities()
        assert all(len(claims) == 1 for claims in identities.values())
        for (one,), (other,) in combinations(identities.values(), 2):
            assert one[0] != other[0] or frozenset([one, other]) in self.cleared

    def the_verbs_agree(self):
        if not self.sent:
            return
        batch = self.some_applications()
        claims = {each["subjects"][0]: claim_of(each["ids"][0]) for each in batch}
        table = gpuiris.admit("g", together(*batch), **SEARCH).decisions
        decisions = {row["subject"]: (row["decision"], row["candidate"]) for row in table}
        reasons = dict(zip(table.subject, table.reason, strict=True))
        cases = {tuple(row.values())[:3] for row in gpuiris.cases("g").cases}
        enrolled = set().union(*self.identities().values())
        for name, (decision, candidate) in decisions.items():
            if decision == "new":
                assert claims[name] in enrolled
                continue
            if reasons[name] == "has applied again under that name":
                assert "superseded" in [
                    each["state"] for each in gpuiris.show("g", candidate)["applications"]
                ]
                continue
            states = {
                each["state"]
                for each in gpuiris.show("g", name)["applications"]
                if (each["decision"], each["candidate"]) == (decision, candidate)
            }
            assert "closed" in states or ("open" in states and (name, decision, candidate) in cases)

    def everyone_gets_an_identity(self):
        """With careful reviews, and good captures under free names."""
        gpuiris.remove("g", held_before="2999-01-01")
        for person in PEOPLE:
            admit(self.captures(person, f"free {person}"), allow_erased=True)
        for _ in range(3):
            self.review(careless_share=0, share=1)
        assert {person for ((person, _),) in self.identities().values()} >= set(PEOPLE)


@pytest.mark.parametrize("seed", range(2))
def test_a_registers_life(seed, here):
    registry = Registry(seed)
    steps = [registry.apply, registry.review] * 2 + [registry.apply_again, registry.repeat]
    steps += [registry.rename, registry.erase, registry.nightly_run]
    for _ in range(3):
        for step in registry.random.sample(steps, len(steps)):
            step()
            registry.nobody_has_two_identities()
        registry.the_verbs_agree()
    registry.everyone_gets_an_identity()
    registry.nobody_has_two_identities()
    assert "cleared" in registry.outcomes
