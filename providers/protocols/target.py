"""The model that `connect` resolved, and its `ModelInfo`."""

from dataclasses import dataclass

from agentloop.provider import ModelInfo, ModelSettings
from agentloop.providers.catalog import surcharges
from agentloop.providers.catalog.models import ModelTraits
from agentloop.providers.presets import Preset
from agentloop.providers.protocols.extra_body import (
    enables_context_editing,
    enables_hosted_tools,
    enables_reasoning,
    excludes_reasoning,
)
from agentloop.values.usage import Price
lazy from agentloop.providers.catalog import prices


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """One model on one host, with the caller's overrides."""

    name: str
    model: str
    host: str
    preset: Preset
    traits: ModelTraits
    is_vendor_host: bool
    """Whether the base URL is on the vendor's domain, where catalog prices apply."""
    is_regional_host: bool
    context_window: int | None
    max_output_tokens: int | None
    price: Price | None
    stall_timeout: float

    @property
    def issuer(self) -> str:
        """Signatures are valid only for the model and the host that issued them."""
        return f"{self.name}@{self.host}"

    def build_model_info(self, settings: ModelSettings, detected_window: int | None) -> ModelInfo:
        traits, extra_body = self.traits, settings.extra_body
        context_window, custom_price = self.context_window or detected_window, self.price
        if custom_price and custom_price.cache_write is None and traits.charges_for_cache_writes:
            custom_price = surcharges.add_cache_write_rate(custom_price, extra_body)
        price = (lambda _: custom_price) if custom_price else None
        if (
            self.is_vendor_host
            and self.preset.catalog_id
            and not (context_window and price)
            and (entry := prices.find_entry(self.preset.catalog_id, self.model))
        ):
            context_window = context_window or entry.context_window or traits.context_window
            is_regional = self.is_regional_host and traits.has_regional_surcharge
            price = price or prices.build_price_function(entry, extra_body, is_regional)
        effort = settings.reasoning_effort
        is_reasoning = traits.is_reasoning_enabled(effort) or enables_reasoning(extra_body)
        return ModelInfo(
            issuer=self.issuer,
            context_window=context_window,
            max_input_tokens=traits.compute_max_input_tokens(context_window),
            max_output_tokens=self.max_output_tokens or traits.max_output_tokens,
            price=price,
            reasons=is_reasoning,
            hides_reasoning=self._can_hide_reasoning(settings, is_reasoning),
            hosted_tools=traits.hosted_tools or enables_hosted_tools(extra_body),
            edits_context=enables_context_editing(extra_body),
            stall_timeout=self.stall_timeout,
            server_address=self.host,
        )

    def _can_hide_reasoning(self, settings: ModelSettings, is_reasoning: bool) -> bool:
        is_listed = self.traits.is_listed
        may_reason = is_reasoning or (not is_listed and settings.reasoning_effort is None)
        if may_reason and excludes_reasoning(settings.extra_body):
            return True
        if is_listed or self.preset.domain is None:
            return is_reasoning and self.traits.hides_reasoning
        # An unlisted name can be a new model, or a gateway's alias for any model.
        return may_reason if self.is_vendor_host and self.preset.hides_reasoning else is_reasoning
