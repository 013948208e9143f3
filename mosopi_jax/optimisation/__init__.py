"""Optimisers, schedules and the entropy temperature."""
