"""What happens to rows of pixels on their way into or out of a kernel, and the sums that this leaves."""
