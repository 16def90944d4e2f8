"""Rules for resizing, cropping and warping images, and for their colours."""
