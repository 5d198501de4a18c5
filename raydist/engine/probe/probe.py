"""`Probe`: computes a few rows whole and in two unequal parts, and finds what makes them agree."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from raydist import checks
from raydist.engine.comm import copies
from raydist.engine.compat import tf_compat
from raydist.engine.inputs.batches import map_present, rows_in, rows_of
from raydist.engine.model import activations, joining, seeds
from raydist.engine.probe import handed, sandbox, scoring
from raydist.engine.probe.steps import TriedStep
from raydist.engine.probe.trial import Trial
from raydist.engine.step.own_code import GRADIENT
from raydist.engine.types import Function, Nest
from raydist.errors import ModelError
from raydist.messages import Splitting

_GATHER = "Compute it from raydist.gather(...), which gives all rows"


@dataclasses.dataclass
class _Comparison:
    """What still differs with a `splitting`. `gap` is the largest in the step's numbers."""

    splitting: Splitting
    whole: Trial
    parts: list[Trial]
    gap: float
    mixes_rows: bool
    problems: list[str]


class Probe:
    """Use it in a `sandbox`. It needs no other worker.

    Attributes:
        notes: What the user should be warned of.
        adds_losses: Whether the step has called `add_loss`.
    """

    def __init__(self, step: TriedStep) -> None:
        self._step, self._built = step, step.built
        built = step.built
        self.notes: list[str] = []
        self.adds_losses = False
        # GPUs multiply with fewer digits, and in another order for each size.
        self._tolerance = 5e-3 if "GPU" in built.replicas.devices[0] else 1e-4
        self._tolerance = 0.02 if built.resolved.is_narrow else self._tolerance
        groups = built.variables.groups
        fixed = {id(v) for v in (*built.trainable, *groups["optimizer"].values()) if v.shape.rank}
        fixed |= {id(table.variable) for table in built.tables}
        self._written = [v for v in built.all_variables if id(v) not in fixed]

    def run(self) -> Splitting:
        try:
            return self._search()
        except ModelError:
            raise
        except Exception as error:
            # If the step is wrong, tracing it says so. It may only be unfit for so few rows.
            is_evaluation = not self._built.can_train and self._built.example.batch[1] is not None
            if self._step.training or is_evaluation:
                self.notes.append(
                    f"{self._step.name} is taken to split over rows, with losses that are means. That "
                    f"could not be checked, since it fails on a few rows: {str(error).strip()[:120]}"
                )
            return Splitting()

    def _search(self) -> Splitting:
        self._rows = self._step.example()
        while (count := int(rows_in(self._rows))) < 4:
            self._rows = map_present(sandbox.twice, self._rows)
        self._count = count
        whole = self._try_whole(Splitting())
        self.adds_losses = bool(whole.added_terms)
        splitting, gaps = self._score(whole)
        best = self._compare(splitting, whole if splitting == Splitting() else None)
        if (refined := self._refined(best)) != splitting:
            best = self._compare(refined, None)
        for remedy, stacks in self._remedies(best):
            try:
                tried = self._compare(remedy, None, stacks=stacks)
            except Exception:  # A `compute_loss` may use tensors that the model has kept.
                continue
            if stacks and (refined := self._refined(tried)) != remedy:
                tried = self._compare(refined, None, stacks=True)
            best = tried if tried.gap < best.gap / 2 else best
            if not best.gap:
                break
        if self._step.is_own:
            self._step.sums = best.whole.own_call.sums
        self._report(best, gaps)
        draws = best.parts[0].part.found
        is_plain = not (
            draws or best.whole.peers.noted or best.splitting.sums or best.splitting.whole_calls
        )
        must_know = whole.has_sparse or self._built.shards_optimizers is None
        sparse = self._sparse(best.splitting) if must_know and self._step.training else {}
        return dataclasses.replace(
            best.splitting,
            draws=draws,
            sparse=frozenset(sparse),
            merged=frozenset(key for key, is_merged in sparse.items() if is_merged),
            is_plain=is_plain,
        )

    def _score(self, whole: Trial) -> tuple[Splitting, dict[str, float]]:
        """The losses and metrics that need all rows, and by name how far off each is without."""
        built, losses, metrics, gaps = self._built, set(), set(), {}
        with sandbox.undone(built, self._written):
            for fed in filter(scoring.can_be_gathered, whole.losses):
                if (gap := scoring.loss_gap(fed, self._count)) is not None:
                    losses.add(joining.kind_of(fed.owner))
                    gaps[f"the loss {fed.owner.name!r}"] = gap
            for fed in filter(scoring.can_be_gathered, whole.metrics):
                metric, is_alone = built.metrics.each[fed.owner], built.replicas.count == 1
                gap = scoring.metric_gap(metric, fed, self._count, on_one_replica=is_alone)
                if gap is not None:
                    metrics.add(fed.owner)
                    gaps[f"the metric {metric.name!r}"] = gap
        return Splitting(frozenset(losses), frozenset(metrics)), gaps

    def _refined(self, first: _Comparison) -> Splitting:
        """With what shows in single terms and calls, however small they are beside the loss."""
        sums = frozenset(
            site
            for site, value in first.whole.added_terms.items()
            if (added := sum(part.added_terms.get(site, 0) for part in first.parts))
            if math.isclose(value, added, rel_tol=self._tolerance)
        )
        calls = handed.whole_calls(first.whole, first.parts)
        metrics = first.splitting.metrics | {at for at, _ in calls if isinstance(at, int)}
        return dataclasses.replace(first.splitting, sums=sums, whole_calls=calls, metrics=metrics)

    def _remedies(self, first: _Comparison) -> Iterator[tuple[Splitting, bool]]:
        """Other splittings to try, the cheapest first, and whether to take draws as stacked."""
        if not first.gap:
            return
        resolved = self._built.resolved
        can_gather = resolved.is_compiled and not (self._built.obstacle or first.mixes_rows)
        for gathered in (None, "outputs", "all") if can_gather else (None,):
            for stacks in (False, True) if first.parts[0].part.has_multiples else (False,):
                if gathered or stacks:
                    yield dataclasses.replace(first.splitting, compute_loss=gathered), stacks

    def _compare(
        self, splitting: Splitting, whole: Trial | None, *, stacks: bool = False
    ) -> _Comparison:
        rows, count = self._rows, self._count
        whole = whole or self._try_whole(splitting)
        first = max(count // 3, 1)
        parts = [
            self._try(splitting, rows_of(rows, span.start, span.stop), span, whole, stacks=stacks)
            for span in (range(first), range(first, count))
        ]
        differing = {}
        for name, value in whole.terms.items():
            added = sum(part.terms.get(name, math.nan) for part in parts)
            if not self._is_close(value, added):
                differing[name if isinstance(name, str) else name[0]] = abs(value - added)
        recorded = [part.activations for part in parts]
        if layer := activations.first_gap(whole.activations, recorded, count, self._tolerance):
            # All that follows it differs too.
            problems = [f"the layer {layer[0]} mixes rows{self._off_by(layer[1])}. {_GATHER}"]
        elif layer := handed.first_gap(whole, parts, self._tolerance):
            problems = [f"what {layer[0]} is given mixes rows{self._off_by(layer[1])}. {_GATHER}"]
        elif problem := self._odd_term(whole, parts) or (differing and self._blame(differing)):
            problems = [problem]
        else:
            problems = list(self._metric_problems(whole, parts))
        gap = max(differing.values(), default=0) + (layer[1] if layer else 0)
        return _Comparison(splitting, whole, parts, gap, bool(layer), problems)

    def _try_whole(self, splitting: Splitting) -> Trial:
        if self._step.is_own:
            # One of its numbers is a sum if the same rows twice double it.
            self._step.sums, count = {}, min(self._count, 6)
            half = rows_of(self._rows, 0, count)
            doubled = map_present(sandbox.twice, half)
            whole = self._try(splitting, doubled, range(2 * count), is_constant=True)
            self._try(splitting, half, range(count), whole, is_constant=True)
        return self._try(splitting, self._rows, range(self._count))

    def _odd_term(self, whole: Trial, parts: Sequence[Trial]) -> str | None:
        for site, value in whole.added_terms.items():
            terms = [part.added_terms.get(site, math.nan) for part in parts]
            mean = sum(term * part.share for term, part in zip(terms, parts, strict=True))
            if not (self._is_close(value, mean) or self._is_close(value, sum(terms))):
                return (
                    f"{self._term_name(site)} is neither a mean nor a sum over rows"
                    f"{self._off_by(abs(value - mean))}. {_GATHER}"
                )
        return None

    def _term_name(self, site: tuple[int, int]) -> str:
        layer = repr(self._built.resolved.layers[site[0]].name) if site[0] >= 0 else "a layer"
        return f"an add_loss term of {layer}"

    def _blame(self, differing: dict[str, float]) -> str:
        names = " and ".join(list(differing)[:3])
        is_custom = self._built.resolved.custom_step(training=self._step.training)
        fault = (
            "doesn't add up over replicas" if is_custom else "is neither a mean nor a sum over rows"
        )
        if self._built.obstacle and not self._step.is_own:
            fault = "is not a mean over rows"
        return (
            f"in {self._step.name}, {names} {fault}{self._off_by(max(differing.values()))}. "
            f"{_GATHER}, or with a "
            "keras.losses.Loss, which takes weights with reduction='mean_with_sample_weight'"
        )

    def _metric_problems(self, whole: Trial, parts: Sequence[Trial]) -> Iterator[str]:
        """Of those that are fed what can't be gathered, such as one number for each batch."""
        with sandbox.undone(self._built, self._written):
            gaps = {
                (metric := self._built.metrics.each[number]).name: scoring.gap_between(
                    scoring.result_of(metric, [state]),
                    scoring.result_of(metric, [part.states[number] for part in parts]),
                    self._tolerance,
                )
                for number, state in whole.states.items()
                if all(number in part.states for part in parts) and self._built.replicas.count > 1
            }
        for name, gap in gaps.items():
            if gap is not None:
                yield (
                    f"the metric {name!r} is fed what doesn't split over rows{self._off_by(gap)}. "
                    "Feed it a dense tensor, with a value for each row"
                )

    def _report(self, found: _Comparison, gaps: dict[str, float]) -> None:
        built, problems = self._built, list(found.problems)
        if built.obstacle:
            problems += [
                f"{name} needs all rows at once{self._off_by(gap)}, which {built.obstacle} rules out. "
                f"Leave {built.obstacle} out for the answer of one process"
                for name, gap in gaps.items()
                if gap and (built.num_microbatches > 1 or "the loss" in name)
            ]
        was_chosen = "local" in (built.config.batch_norm, built.factory.batch_norm)
        if built.obstacle and found.whole.norms and not was_chosen:
            problems.append(
                f"batch norm in {checks.listed(dict.fromkeys(found.whole.norms), 3)} sees only its part "
                f"of a batch, since {built.obstacle} rules out global statistics. Leave that out for the "
                'answer of one process, or accept this with Config(batch_norm="local")'
            )
        self.notes += [joining.INEXACT + problem for problem in problems]
        if built.eager or not self._step.training:  # A traced training step's graph tells.
            self.notes += map(seeds.stateful_note, sorted(found.whole.part.stateful)[:1])
        zeros = [site for site, value in found.whole.added_terms.items() if not value]
        if zeros and self._step.training:
            self.notes.append(
                f"{self._term_name(zeros[0])} is taken to be a mean over rows. That could not be "
                "checked, since it is 0 on the first rows. If it is a sum, sum raydist.gather(...)"
            )
        sums = self._step.sums
        unknown = [s for s in found.whole.terms if s[0] == GRADIENT and s not in sums]
        if unknown and self._step.training:
            self.notes.append(
                f"the losses of {self._step.name} are taken to be means over rows. That could not be "
                "checked, since one is 0 on the first rows"
            )

    def _sparse(self, splitting: Splitting) -> dict[str, bool]:
        """By key, whether a sparse gradient is merged: the same rows twice repeat no index in it."""
        doubled = map_present(sandbox.twice, self._rows)
        trial = self._try(splitting, doubled, range(2 * self._count), differentiates=True)
        keys = {
            id(each): key
            for key, variable in self._built.variables.by_key.items()
            for each in (variable, copies.backing(variable))
        }
        found: dict[str, bool] = {}
        for source, gradient in trial.gradients:
            if isinstance(gradient, tf.IndexedSlices) and id(source) in keys:
                is_merged = 0 < len(gradient.indices) == len(np.unique(gradient.indices))
                found[keys[id(source)]] = is_merged or found.get(keys[id(source)], False)
        return found

    def _try(
        self,
        splitting: Splitting,
        rows: Nest,
        span: range,
        whole: Trial | None = None,
        *,
        stacks: bool = False,
        is_constant: bool = False,
        differentiates: bool = False,
    ) -> Trial:
        built = self._built
        trial = Trial(built, splitting, span, whole, stacks=stacks, is_constant=is_constant)

        def noted(compute: Function, target: Nest, sources: Nest) -> Nest:
            grads = compute()
            trial.gradients += zip(tf.nest.flatten(sources), tf.nest.flatten(grads), strict=True)
            return grads

        with (
            sandbox.undone(built, self._written),
            tf_compat.patched_gradients(noted, lambda original, *a, **k: original(*a, **k)),
            tf_compat.patched_replica_context(
                "all_reduce", lambda original, *a, **k: trial.peers.answer(original(*a, **k))
            ),
        ):
            for metric in built.metrics.each:
                scoring.reset(metric, is_first=not span.start)
            with (
                joining.intercepting(built, splitting),
                joining.joined(trial),
                activations.recording(trial.activations) as sparse,
            ):
                self._step.call(trial, rows, differentiates=differentiates)
            for fed in trial.metrics:
                if not scoring.can_be_gathered(fed):
                    trial.states[fed.owner] = copies.read(built.metrics.each[fed.owner].variables)
        leaves = [leaf for leaf in tf.nest.flatten(rows) if leaf is not None]
        trial.has_sparse = bool(sparse) or not all(isinstance(leaf, tf.Tensor) for leaf in leaves)
        return trial

    def _is_close(self, one: float, other: float) -> bool:
        is_close = math.isclose(one, other, rel_tol=self._tolerance, abs_tol=1e-6)
        return is_close or not math.isfinite(one - other)

    def _off_by(self, gap: float) -> str:
        return (
            f" (off by {gap:.2g} on {self._count} rows in two parts)" if math.isfinite(gap) else ""
        )
