"""Labels of the sandboxes that Caisson starts for work of its own."""

BUILD_LABEL = "caisson.build"
VOLUME_HELPER_LABEL = "caisson.volume-keeper"
OWN_LABELS = frozenset((BUILD_LABEL, VOLUME_HELPER_LABEL))
