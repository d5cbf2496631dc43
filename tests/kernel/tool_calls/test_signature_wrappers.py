"""Tools made from partials, decorated functions, methods and callable objects."""

import inspect
import json
from functools import Placeholder, lru_cache, partial, partialmethod, update_wrapper, wraps
from typing import TypedDict, Unpack

import pytest
from pydantic import validate_call

from agentloop import MisuseError, NodeSpec, ToolContext, tool
from agentloop.testing import call
from tests.kernel.support import run_script

TENANT = "tenant-42"


def search(tenant: str, query: str) -> str:
    """Search the orders.

    Args:
        tenant: The tenant whose orders are searched.
        query: The search terms.
    """
    return f"{tenant}:{query}"


@wraps(search)
async def search_async(*args, **kwargs):
    return search(*args, **kwargs)


def wrap_function(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def declare_signature(function):
    wrapper = wrap_function(function)
    wrapper.__signature__ = inspect.signature(function)
    return wrapper


@wraps(search)
def search_own_tenant(query):
    return search(TENANT, query)


class Decorator:
    """A decorator that is a class."""

    def __init__(self, function):
        update_wrapper(self, function)

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)


class Orders:
    def search(self, tenant: str, query: str) -> str:
        return search(tenant, query)

    search.__doc__ = search_async.__doc__
    by_position = partialmethod(search, TENANT)
    by_keyword = __call__ = partialmethod(search, tenant=TENANT)
    by_class = partialmethod(classmethod(search), TENANT)
    by_static = partialmethod(staticmethod(search_async), tenant=TENANT)
    decorated = partialmethod(lru_cache(search), tenant=TENANT)
    declared = tool(partialmethod(search, TENANT))


class ArchivedOrders(Orders):
    def search(self, tenant: str, query: str) -> str:
        return super().search(tenant, query)


BOUND_FUNCTIONS = {
    "keyword": partial(search, tenant=TENANT),
    "positional": partial(search, TENANT),
    "nested": partial(wrap_function(partial(wrap_function(search), tenant=TENANT))),
    "decorated_twice": wrap_function(wrap_function(partial(search, tenant=TENANT))),
    "updated_keyword": update_wrapper(partial(search, tenant=TENANT), search),
    "updated_positional": wrap_function(update_wrapper(partial(search, TENANT), search)),
    "copied_signature": update_wrapper(partial(f := declare_signature(search), TENANT), f),
    "declared_signature": declare_signature(partial(search, tenant=TENANT)),
    "sync_over_async": wrap_function(partial(search_async, tenant=TENANT)),
    "cached": lru_cache(partial(search, tenant=TENANT)),
    "validated": validate_call(partial(search, tenant=TENANT)),
    "decorator_class": Decorator(partial(search, tenant=TENANT)),
    "narrow_wrapper": search_own_tenant,
    "tool": partial(tool(search), tenant=TENANT),
    "partialmethod_positional": Orders().by_position,
    "partialmethod_keyword": wrap_function(Orders().by_keyword),
    "partialmethod_unbound": partial(Orders.by_keyword, Orders()),
    "partialmethod_unbound_positional": partial(Orders.by_position, Orders()),
    "partialmethod_class": Orders.by_class,
    "partialmethod_static": Orders.by_static,
    "partialmethod_decorated": Orders().decorated,
    "partialmethod_tool": Orders().declared,
    "inherited_docstring": partial(ArchivedOrders().search, TENANT),
    "callable_object": Orders(),
}


@pytest.mark.threads
@pytest.mark.parametrize("case", BOUND_FUNCTIONS)
async def test_bound_value_is_neither_shown_to_the_model_nor_settable(case):
    search_tool = tool(BOUND_FUNCTIONS[case])
    name = "Orders" if case == "callable_object" else "search"
    assert (search_tool.name, search_tool.description) == (name, "Search the orders.")
    assert search_tool.parameters["properties"] == {
        "query": {"type": "string", "description": "The search terms."}
    }
    assert "tenant" not in json.dumps(search_tool.parameters)
    calls = [call(name, {"query": "a"}), call(name, {"query": "a", "tenant": "other"})]
    accepted, rejected = (await run_script([calls, "Done."], tools=[search_tool])).result.receipts
    assert (accepted.result, rejected.status) == (f"{TENANT}:a", "invalid")


def test_bound_typed_dict_key_is_hidden():
    class Options(TypedDict):
        tenant: str
        query: str

    def search(**options: Unpack[Options]): ...

    assert list(tool(partial(search, tenant=TENANT)).parameters["properties"]) == ["query"]


async def test_positional_only_parameters_are_passed_by_position():
    async def scale(context: ToolContext, value: int, factor: int, offset: int = 1, /, *, unit=""):
        return f"{context.run_id} {value * factor + offset}{unit}"

    scale_tool = tool(partial(scale, Placeholder, Placeholder, 3))
    script = [call("scale", {"unit": "m", "value": 2}), "Done."]
    assert list(scale_tool.parameters["properties"]) == ["value", "offset", "unit"]
    assert (await run_script(script, tools=[scale_tool])).result.receipts[0].result == "r 7m"


def test_name_and_docstring_of_a_wrapper_override_the_wrapped_ones():
    function = partial(search, TENANT)
    function.__name__, function.__doc__ = "search_mine", "Search my orders."
    search_tool = tool(wrap_function(function))
    assert (search_tool.name, search_tool.description) == ("search_mine", "Search my orders.")


def test_declared_signature_replaces_variadic_parameters():
    def forward(**arguments):
        return arguments

    forward.__signature__ = inspect.signature(search)
    assert tool(forward).parameters["required"] == ["tenant", "query"]


def test_wrapper_can_collect_the_items_of_a_generator():
    def count_up(end: int):
        yield from range(end)

    count_tool = tool(wraps(count_up)(lambda end: list(count_up(end))))
    assert count_tool(**count_tool.parse('{"end": 2}')) == [0, 1]


class Account:
    currency = "EUR"

    def __init__(self, balance):
        self.balance = balance

    @tool(idempotent=True)
    async def deposit(self, amount: int, /) -> int:
        """Deposit money."""
        self.balance += amount
        return self.balance

    @tool
    @classmethod
    async def get_currency(cls) -> str:
        return cls.currency

    @tool
    @staticmethod
    async def negate(amount: int) -> int:
        return -amount


async def test_decorated_method_is_bound_to_each_instance():
    first, second = Account(1), Account(10)
    tools = [second.deposit, Account.get_currency, first.negate]
    assert all(method_tool.is_async for method_tool in tools)
    calls = [call("deposit", {"amount": 5}), call("get_currency"), call("negate", {"amount": 2})]
    receipts = (await run_script([calls, "Done."], tools=tools)).result.receipts
    assert [receipt.result for receipt in receipts] == ["15", "EUR", "-2"]
    assert (first.deposit.description, first.deposit.idempotent) == ("Deposit money.", True)
    assert (await first.deposit(1), await Account.deposit(first, 1)) == (2, 3)
    with pytest.raises(MisuseError, match="get a method from an instance"):
        NodeSpec("n", tools=[Account.deposit])
