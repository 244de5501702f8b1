"""A volume's contents. The host never reads a guest's file system, so a VM always does."""

from caisson_api.frontends.e2b.volumes import contents

ROUTES = [*contents.routes]
