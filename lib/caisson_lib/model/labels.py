"""Labels of the sandboxes that Caisson starts for work of its own."""

BUILD_LABEL = "caisson.build"
KEEPER_LABEL = "caisson.volume-keeper"
OWN_LABELS = frozenset((BUILD_LABEL, KEEPER_LABEL))
