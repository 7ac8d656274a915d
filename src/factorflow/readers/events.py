"""Event types and their weights. It must stay cheap to import."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache

# A negative type has minus the weight of what it undoes.
_TYPES_BY_WEIGHT = {
    1: "view viewed pv pageview view_item view_product view_content product_view product_viewed item_view "
    "detail detail_page_view click clicked product_click product_clicked select_item visit open read "
    "play played listen watch watched stream",
    2: "favourite favorite fav like liked save saved bookmark collect share follow wishlist add_to_wishlist "
    "product_added_to_wishlist download comment review",
    3: "cart carts basket add_to_cart add_cart cart_add add_to_basket added_to_cart product_added",
    4: "checkout begin_checkout checkout_started add_payment_info add_shipping_info",
    5: "purchase purchased purchase_complete buy bought transaction order orders ordered order_completed "
    "sale conversion install subscribe",
    0: "impression view_item_list view_promotion view_cart search scroll session_start first_visit "
    "user_engagement",
    -1: "skip skipped",
    -2: "unlike unfavourite unfavorite unfav unfollow remove_from_wishlist",
    -3: "remove_from_cart remove_cart cart_remove remove_from_basket removed_from_cart product_removed",
    -5: "refund refunded order_refunded return returned cancel cancelled canceled unsubscribe "
    "dislike disliked not_interested hide",
}


@lru_cache(maxsize=1024)  # a server resolves the same few types in every request
def _strip_punctuation(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


_DEFAULT_WEIGHTS = {
    _strip_punctuation(name): weight for weight, names in _TYPES_BY_WEIGHT.items() for name in names.split()
}


def resolve_event_weight(name: str, overrides: Mapping[str, float] | None = None) -> float | None:
    """Returns the weight of the event type `name`, or None if it is unknown. A weight of 0 drops the type.

    The keys of `overrides` are lowercase. Punctuation is ignored, so `AddToCart` is `add_to_cart`.
    """
    overrides = overrides or {}
    if (weight := overrides.get(name.strip().lower())) is None:
        weights = {_strip_punctuation(other): value for other, value in overrides.items()}
        weight = weights.get(key := _strip_punctuation(name), _DEFAULT_WEIGHTS.get(key))
    return None if weight is None else float(weight)


def parse_event_weights(text: str | None) -> dict[str, float]:
    """Parses the setting `event_weights`, such as "view:1,cart:3". Raises ValueError if it is malformed."""
    pairs = [re.fullmatch(r"\s*(\S.*?)\s*:\s*([-+]?\d*\.?\d+)\s*", part) for part in (text or "").split(",")]
    weights = {pair[1].lower(): float(pair[2]) for pair in pairs if pair}
    if text and not (all(pairs) and all(map(math.isfinite, weights.values()))):
        raise ValueError("give a number for each type, as in view:1,cart:3,purchase:5")
    return weights
