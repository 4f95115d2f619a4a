"""One module for each contender, on its default settings except where a comment says otherwise.

Each defines:

    local()                       a model that plays `benchmarks.script` in process
    remote(url)                   its Chat Completions client
    agent(model, tool)            an agent, or whatever `run` needs
    await run(agent, prompt, turns)   the final answer
    await stream(agent, prompt)       each chunk of text, as a consumer gets it

Those that have graphs and a SQLite store add `chain(functions)`, `fan_out(functions)`,
`run_graph(graph, value)` and `durable(path, tool)`.

`benchmarks.startup` times a module's import, so its top imports only what an agent with a tool
needs. `PRELOAD` names slow late imports, which other workloads then need not repeat.
"""
