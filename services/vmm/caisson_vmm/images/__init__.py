"""What a VM starts from: kernel, initrd, agent disk and template, built on first use."""

from caisson_vmm.images.catalogue import Images
from caisson_vmm.images.templates import TEMPLATES

__all__ = ["TEMPLATES", "Images"]
