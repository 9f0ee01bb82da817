"""A jaxpr as a graph to match in: small calls are opened up, and dead code is left out."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxmx import jaxprs

# `relu`, `where`, `var` and a dot that quantizes its input are calls of this size or less.
LARGEST_OPENED = 48
LARGEST_REGION = 96
_CALLS = ("jit", "closed_call", "custom_jvp_call")


@dataclasses.dataclass(eq=False)
class Node:
    name: str
    params: dict[str, Any]
    inputs: list[Any]
    outputs: list[Any]
    owner: int  # the number of the jaxpr's own equation that it is, or is inside
    place: int = 0
    verdicts: dict[Any, bool] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class _Inner:
    """A variable inside a call. Each call needs its own, though they may share a jaxpr."""

    aval: Any


Admits = Callable[[Node], bool]


def remembered(test: Admits) -> Admits:
    """Each pattern asks the same of a node many times."""

    def ask(node: Node) -> bool:
        if test not in node.verdicts:
            node.verdicts[test] = test(node)
        return node.verdicts[test]

    return ask


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def is_outer(atom: Any) -> bool:
    """Only the jaxpr's own variables can enter or leave a fusion."""
    return not isinstance(atom, _Inner | Literal)


class Graph:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.equations = jaxpr.eqns
        self.claimed: set[Node] = set()
        self.users: dict[Any, list[Node]] = collections.defaultdict(list)
        self._outside = Node("outside", {}, [], [], len(jaxpr.eqns), place=1 << 62)
        self.keep(jaxpr.outvars)
        self.by_owner = [
            list(_nodes(equation, equation.invars, equation.outvars, owner))
            for owner, equation in enumerate(jaxpr.eqns)
        ]
        self.nodes: list[Node] = []
        for place, node in reversed(list(enumerate(itertools.chain(*self.by_owner)))):
            if jaxpr.eqns[node.owner].effects or any(x in self.users for x in node.outputs):
                node.place = place
                self.nodes.append(node)
                for variable in dict.fromkeys(variables(node.inputs)):
                    self.users[variable].append(node)
        self.nodes.reverse()
        self._producers = {x: node for node in self.nodes for x in node.outputs}

    def producer(self, atom: Any) -> Node | None:
        return None if isinstance(atom, Literal) else self._producers.get(atom)

    def keep(self, atoms: Iterable[Any]) -> None:
        """From now on these are read from outside, so no fusion may hide them."""
        for variable in variables(atoms):
            self.users[variable].append(self._outside)

    def grow_forward(self, start: Node, admits: Admits) -> Iterator[tuple[Any, list[Node]]]:
        """Take in what follows `start`, in order. Each step gives the nodes so far and, if all
        but one of their values are used among them alone, that value."""
        region, waiting = list[Node](), [(start.place, start)]
        unread: dict[Any, int] = {}
        while waiting and len(region) < LARGEST_REGION:
            _, node = heapq.heappop(waiting)
            if node is self._outside or node in self.claimed or (region and not admits(node)):
                return
            region.append(node)
            for variable in unread.keys() & set(variables(node.inputs)):
                unread[variable] -= 1
            for variable in node.outputs:
                unread[variable] = len(self.users[variable])
                for user in self.users[variable]:
                    if (user.place, user) not in waiting:
                        heapq.heappush(waiting, (user.place, user))
            needed = [variable for variable, count in unread.items() if count]
            yield needed[0] if len(needed) == 1 and is_outer(needed[0]) else None, list(region)

    def cuts(self, start: Node, admits: Admits) -> list[tuple[Any, list[Node]]]:
        """Where a fusion from `start` could end, furthest first: the result, and its nodes."""
        return [cut for cut in self.grow_forward(start, admits) if cut[0] is not None][::-1]

    def grow_back(self, nodes: Iterable[Node], atoms: Iterable[Any], admits: Admits) -> set[Node]:
        """`nodes`, and whatever leads to `atoms` for their sake alone."""
        region, waiting = set(nodes), list[tuple[int, Node]]()
        opened = {node.owner for node in region}

        def admits_call(node: Node) -> bool:
            """A call cannot be taken in part."""
            size = _size(node)
            return all(admits(x) for x in self.by_owner[node.owner] if _size(x) >= size)

        while len(region) < LARGEST_REGION:
            for found in filter(None, map(self.producer, atoms)):
                if found not in region and (-found.place, found) not in waiting:
                    heapq.heappush(waiting, (-found.place, found))
            if not waiting:
                break
            _, node = heapq.heappop(waiting)
            is_private = all(user in region for x in node.outputs for user in self.users[x])
            is_taken = is_private and node not in self.claimed and admits(node)
            if is_taken := is_taken and (node.owner in opened or admits_call(node)):
                region.add(node)
                opened.add(node.owner)
            atoms = node.inputs if is_taken else ()
        return region

    def inputs_of(self, nodes: Iterable[Node]) -> tuple[list[JaxprEqn], list[Any]]:
        """The equations that these nodes are in, and the variables that they take from others."""
        equations = [self.equations[owner] for owner in sorted({node.owner for node in nodes})]
        made = {x for equation in equations for x in equation.outvars}
        read = variables(x for equation in equations for x in equation.invars)
        return equations, [x for x in dict.fromkeys(read) if x not in made]


def _size(node: Node) -> int:
    sizes = (getattr(y.aval, "size", 0) for y in node.outputs)
    return max((size for size in sizes if isinstance(size, int)), default=0)


def _nodes(
    equation: JaxprEqn, inputs: Sequence[Any], outputs: Sequence[Any], owner: int
) -> Iterator[Node]:
    if not _is_opened(equation):
        yield Node(equation.primitive.name, equation.params, list(inputs), list(outputs), owner)
        return
    body = jaxprs.called_jaxpr(equation).jaxpr
    renamed = dict(zip(body.invars, inputs, strict=True))

    def rename(atoms: Sequence[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]

    for inner in body.eqns:
        renamed |= {x: _Inner(x.aval) for x in inner.outvars}
        yield from _nodes(inner, rename(inner.invars), rename(inner.outvars), owner)
    for result, output in zip(rename(body.outvars), outputs, strict=True):
        yield Node("copy", {}, [result], [output], owner)


def _is_opened(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _CALLS or equation.effects:
        return False
    body, params = jaxprs.called_jaxpr(equation), equation.params
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    beyond = itertools.islice(jaxprs.all_equations(body), LARGEST_OPENED, None)
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return not (body.consts or is_placed or any(True for _ in beyond))
