"""The rules for data split over domains."""

DOMAIN_RULES: dict[str, object] = {}
