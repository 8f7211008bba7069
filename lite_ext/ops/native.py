"""The CPU kernels, on the fastest instruction set that the processor supports."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import _lite_ext_cpu

from lite_ext.ops import fork

INSTRUCTION_SETS = dict(_lite_ext_cpu.list_instruction_sets())
kernels = next(iter(INSTRUCTION_SETS.values()))
fork.register_fork_handlers()


def cache_view[Owner](create: Callable[[Owner], Any]) -> Callable[[Owner], Any]:
    """Cache a method that returns a kernel's view of its object, which can't be pickled with it."""
    views: WeakKeyDictionary[Owner, Any] = WeakKeyDictionary()

    def get_view(owner: Owner) -> Any:
        if (view := views.get(owner)) is None:
            view = views[owner] = create(owner)
        return view

    return get_view
