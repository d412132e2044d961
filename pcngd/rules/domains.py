"""The rules for data split over domains. An objective is imported when it is used, so that refusals stay quick."""

DOMAIN_RULES: dict[str, str] = {}
