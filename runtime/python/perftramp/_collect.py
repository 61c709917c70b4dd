"""Finding the code that a module, a class or a function defines, without running any of it."""

import gc
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Dict, Iterable, Iterator, List


def code_in(root: object) -> List[CodeType]:
    """Return the code objects in `root`."""
    if isinstance(root, CodeType):
        outermost: Iterable[CodeType] = [root]
    elif isinstance(root, ModuleType):
        inside = [
            it for name, it in list(sys.modules.items()) if name.startswith(f"{root.__name__}.")
        ]
        modules = [root, *(it for it in inside if type(it) is ModuleType)]
        outermost = [
            code for it in modules for code in _functions_under(vars(it).values(), it.__name__)
        ]
    elif isinstance(root, type) or _wraps_functions(root):
        outermost = _functions_under([root], getattr(root, "__module__", None))
    else:
        raise TypeError(
            f"expected a code object, a function, a class or a module, not {type(root).__name__}"
        )
    found: Dict[int, CodeType] = {}
    waiting = list(outermost)
    while waiting:
        code = waiting.pop()
        if id(code) not in found:
            found[id(code)] = code
            waiting.extend(item for item in code.co_consts if isinstance(item, CodeType))
    return list(found.values())


def _wraps_functions(item: object) -> bool:
    """Return whether `item` is callable or a descriptor, as what decorators return is."""
    return callable(item) or hasattr(type(item), "__get__")


def _functions_under(items: Iterable[object], module: object) -> Iterator[CodeType]:
    """Follow the classes of `module`, and decorators. `type()` is used, which no proxy can fake."""
    seen: Dict[int, object] = {}
    waiting = list(items)
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if issubclass(type(item), type):
            if vars(item).get("__module__") == module:
                waiting.extend(vars(item).values())
        elif type(item) is FunctionType:
            if module is None or item.__module__ == module:
                yield item.__code__
            waiting.extend(gc.get_referents(*(item.__closure__ or ())))
        elif type(item) is MethodType:
            waiting.append(item.__func__)
        elif _wraps_functions(item):
            for part in gc.get_referents(item):
                waiting.extend(part.values() if type(part) is dict else [part])
