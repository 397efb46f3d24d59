"""What an algorithm learns from. It names one feed, which gives its `learn` each batch."""

from jaxrl.core.records import Trajectory
from jaxrl.feeds.buffer import Buffer, Transitions
from jaxrl.feeds.episodes import Episodes
from jaxrl.feeds.feed import Collected, Feed, Player
from jaxrl.feeds.offline import Offline
from jaxrl.feeds.replay import Replay
from jaxrl.feeds.rollouts import Rollouts

__all__ = [
    "Rollouts",
    "Episodes",
    "Replay",
    "Offline",
    "Trajectory",
    "Transitions",
    "Buffer",
    "Feed",
    "Player",
    "Collected",
]
