"""A verifiers taskset with a tool server, for verifiers' Python."""

import verifiers.v1 as vf


class SumsToolset(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "sums"

    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Add two numbers."""
        return a + b


class SumsData(vf.TaskData):
    answer: int


class SumsTaskConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig | None = None


class SumsTask(vf.Task[SumsData, vf.State, SumsTaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [SumsToolset(config.tools)] if config.tools else []

    @vf.reward(weight=2.0)
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == f"It is {self.data.answer}.")

    @vf.reward(weight=0.25)
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class SumsConfig(vf.TasksetConfig):
    first: int = 2
    count: int = 20
    task: SumsTaskConfig = SumsTaskConfig()


class SumsTaskset(vf.Taskset[SumsTask, SumsConfig]):
    def load(self):
        print("A taskset may print.")
        numbers = range(self.config.first, self.config.first + self.config.count)
        return [SumsTask(SumsData(prompt=f"What is {a} + 3?", answer=a + 3), self.config.task) for a in numbers]


__all__ = ["SumsTaskset"]

if __name__ == "__main__":
    SumsToolset.run()
