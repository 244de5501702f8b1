"""What a VM starts from: kernel, initrd, agent disk and template, built on first use."""

from caisson_vmm.images.cache import Image
from caisson_vmm.images.catalogue import Images, ImageSet
from caisson_vmm.images.disks import format_disk
from caisson_vmm.images.kernel import KERNEL_ARGUMENTS
from caisson_vmm.images.programs import Progress
from caisson_vmm.images.templates import TEMPLATES

__all__ = [
    "KERNEL_ARGUMENTS",
    "TEMPLATES",
    "Image",
    "ImageSet",
    "Images",
    "Progress",
    "format_disk",
]
