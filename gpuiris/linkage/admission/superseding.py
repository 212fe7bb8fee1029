"""When a new application stands in place of a held one."""

from collections import defaultdict

import numpy as np

from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.linkage.admission.settling import casefile_of
from gpuiris.linkage.evidence.doubts import NO_DOUBT, ONLY_TOGETHER
from gpuiris.linkage.marks.people import likeness
from gpuiris.search.setup import Setup


def _come_again(register: Register, setup: Setup, captures: Array, newer: Array) -> Array:
    """Whether each of these captures' eyes is among the usable ones of its `newer` application."""
    numbers, usable = register.captures_of(newer), defaultdict(list)
    numbers = numbers[register.captures.fault[numbers - HELD] == b""]
    for application, number in zip(register.application_of(numbers), numbers.tolist(), strict=True):
        usable[application].append(number)
    pairs = [([old], usable[new]) for old, new in zip(captures.tolist(), newer, strict=True)]
    # Any rotation may match here, so the score is held stricter than the one-to-one threshold.
    threshold = (setup.threshold.value + setup.threshold.one_to_one) / 2
    alike: Array = likeness(pairs, register)[0][:, 0] <= threshold
    return alike


def supersede_namesakes(register: Register, setup: Setup, fresh: Array, of_format_2: bool) -> None:
    """An application under a held one's name stands in its place, if it is the same person's or
    if nothing is kept of the held one. `of_format_2` says that this very batch was held then."""
    new_captures = register.captures_of(fresh)
    names = register.records.labels(new_captures).names
    by_name = dict(zip(names.tolist(), register.application_of(new_captures), strict=True))
    captures = np.setdiff1d(register.find_held("names", names), new_captures)
    owners = register.application_of(captures)
    old_names = register.records.labels(captures).names.tolist()
    successors = np.array([by_name[name] for name in old_names], np.int64)
    older, firsts = np.unique(owners, return_index=True)
    again = _come_again(register, setup, captures, successors)

    # Applying again must shed neither a match nor an eye of someone who has one. A match that
    # rested on an artefact does go with its capture.
    matches = register.matches
    lasting = np.isin(matches.doubt, (NO_DOUBT, ONLY_TOGETHER)) & (matches.valid > 0)
    standing = matches[lasting & ~matches.cleared]
    matched = register.living(np.append(standing.probe, standing.gallery))
    suspected = np.isin(older, register.application_of(matched))
    suspected |= register.applications.state[older] == State.CLOSED
    if len(older):  # nor may one of several people who shared a name stand for the others
        casefile = casefile_of(register, setup, older)
        suspected |= np.isin(older, casefile.applications(casefile.conflicts.mixed))
    left_out = (register.captures.fault[captures - HELD] == b"") & ~again
    same_person = np.isin(older, owners[again]) & ~(suspected & np.isin(older, owners[left_out]))
    same_person |= of_format_2 & (register.applications.digest[older] == b"")
    not_kept = ~np.isin(older, owners[register.records.valid_bits(captures) > 0])
    chosen = same_person | not_kept
    register.supersede(older[chosen], successors[firsts][chosen], same_person[chosen], lasting)


def supersede_relabelled(register: Register, setup: Setup, fresh: Array, hits: Hits) -> None:
    """Those who are held for their labels are told to give the same captures others. `hits` are
    the `fresh` applications'. A name that several people shared may come again as several."""
    copies = hits[(hits.differing == 0) & (hits.gallery >= HELD)]
    stored = register.matches.hits  # some of the captures may have come again on earlier nights
    earlier = stored[(stored.differing == 0) & (stored.valid > 0) & (stored.gallery >= HELD)]
    concerned = np.isin(
        register.application_of(earlier.gallery), register.application_of(copies.gallery)
    )
    copies = Hits.join([copies, earlier[concerned]])
    copies = copies[np.unique(copies.gallery, return_index=True)[1]]
    owners, copiers = register.application_of(copies.gallery), register.application_of(copies.probe)
    older, firsts, copied = np.unique(owners, return_index=True, return_counts=True)
    usable = np.sort(register.captures.application[register.captures.fault == b""])
    whole = copied >= np.searchsorted(usable, older, "right") - np.searchsorted(usable, older)
    whole &= (older > 0) & ~np.isin(older, fresh)
    if not whole.any():
        return
    casefile = casefile_of(register, setup, older[whole])
    taken = np.concatenate([grounds.subject for grounds in casefile.grounds_in_labels()])
    mixed = np.isin(older, casefile.applications(casefile.conflicts.mixed))
    mixed &= register.applications.state[older] == State.OPEN
    divided = np.isin(older, owners[copiers != np.repeat(copiers[firsts], copied)])
    chosen = whole & np.where(divided, mixed, np.isin(older, casefile.applications(taken)))
    lasting = np.zeros(len(register.matches), bool)  # the same bits find the same matches again
    register.supersede(older[chosen], copiers[firsts][chosen], ~divided[chosen], lasting)
