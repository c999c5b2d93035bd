"""The QA models that Knot queries, behind one interface that caches and counts calls."""

from knot.teachers.base import Teacher
from knot.teachers.protocol import Capabilities, Completion, Reply, Request

__all__ = ["Capabilities", "Completion", "Reply", "Request", "Teacher"]
