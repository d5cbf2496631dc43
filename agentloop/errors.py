"""The error that reaches callers. Every other outcome of a run is a `Termination`."""


class MisuseError(ValueError):
    """The caller's configuration is invalid. It is raised before anything is spent.

    Args:
        problem: What is wrong.
        advice: How a Python caller corrects it. The message is `problem; advice.`
        parameter: The keyword argument that `advice` refers to, so that another interface, such as
            the command line, can give its own advice.
    """

    def __init__(self, problem: str, *, advice: str = "", parameter: str | None = None) -> None:
        super().__init__(f"{problem}; {advice}." if advice else problem)
        self.problem, self.parameter = problem, parameter
