"""The `LLM` facade, and a request's way from text to answer, in the order to read it:

facade      a call becomes a `Request` (request.py), as the commands and the server make them too
preparing   it is checked, templated and tokenized, and its grammar compiled: `Prepared`
service     starts it, and waits for it or streams it
running     makes the engine's `Job` of it, with a `Choice` for each answer
choice      the engine hands it logits; it picks a token, and decides whether that is the last
transcript  collects the tokens' text as `Delta`s and a `Completion` (results.py)
stream      carries the deltas to the reader
"""
