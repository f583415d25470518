"""What a guard raises."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.locating import Place
from gradserve_worker.messages import Code


class Misuse(Exception, ABC):
    @abstractmethod
    def describe(self, raised: Place, code: Mapping[str, Code]) -> tuple[JobFailure, Place]:
        """The job's error, and the line to blame."""
