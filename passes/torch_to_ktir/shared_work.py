"""The work that a layer leaves to `main`, which records it again for each call.

That is all the layer's host work, such as transposing a weight. It is also the device work that
every call would do alike, such as finding the largest value in a mask, which `main` then does once.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from torch_mlir import ir

from ktir.dialect.aten import substitute
from ktir.passes.torch_to_ktir.builder import Builder
from ktir.passes.torch_to_ktir.emit import needs
from ktir.passes.torch_to_ktir.values import (
    Carried,
    Computed,
    DeviceValue,
    Host,
    HostWork,
    Upload,
    Work,
)


class SharedWork:
    def __init__(
        self,
        layer: Builder,
        steps: Sequence[Work],
        roots: Iterable[object],
        differing: Iterable[Host],
        alike: Collection[DeviceValue] = (),
    ) -> None:
        """`differing` are the host operands that are not the same in every call of the layer, and
        `alike` are device operands that are."""
        self._choices = layer.choices
        self.on_host = [step for step in steps if isinstance(step, HostWork)]
        self.on_device: dict[Computed, None] = {}
        own = set[object](differing)

        def is_alike(x: DeviceValue) -> bool:
            return x.host not in own if isinstance(x, Upload) else x in self.on_device or x in alike

        # A buffer that the layer returns, writes into or carries must be its own.
        kept = {*roots, *(step.into for step in steps if isinstance(step, Computed))}
        kept |= {x.initial for step in steps for x in needs(step) if isinstance(x, Carried)}
        for step in steps:
            if isinstance(step, HostWork) and not own.isdisjoint(needs(step)):
                own.update(step.call.results)
            elif isinstance(step, Computed) and all(map(is_alike, step.operands)):
                # No op could give narrow data the stick that its reader in the layer wants.
                is_own = step.loop or step.into or step in kept or step.format.is_narrow
                self.on_device.update({} if is_own else {step: None})

    def is_passed(self, item: object) -> bool:
        """Whether the layer must be given a value that it reads, and does not make it."""
        return isinstance(item, Host) or item in self.on_device

    def record(
        self,
        main: Builder,
        hosts: dict[Host, Host],
        passed: dict[DeviceValue, DeviceValue],
        relocated: Callable[[ir.Location], ir.Location],
    ) -> None:
        """Records the work in `main`, for one call.

        `hosts` and `passed` map the layer's operands to those of the call, and gain the results.
        """

        def actual(host: Host) -> Host:
            return hosts.get(host, host)

        origin = main.origin
        for work in self.on_host:
            main.origin = replace(work.origin, location=relocated(work.origin.location))
            args = substitute(work.call.args, Host, actual)
            made = main.call(work.call._replace(args=args, location=relocated(work.call.location)))
            pairs = zip(work.call.results, made, strict=True)
            hosts.update((old, new) for old, new in pairs if isinstance(old, Host) and new)
        for step in self.on_device:
            for old in (x for x in step.operands if isinstance(x, Upload)):
                passed[old] = main.upload(
                    actual(old.host), old.shape, old.format, old.limit, old.is_table
                )
            main.origin, reads = step.origin, [passed[operand] for operand in step.operands]
            passed[step] = value = main.compute(step.compute, reads, step.shape, step.format)
            if isinstance(value, Computed) and step in self._choices:
                main.choices[value] = self._choices[step]
        main.origin = origin
