// An answer as plain data, and how a stream fills it in.

import { events, request } from "./api.js";

export function newAnswer(settings) {
  return {
    role: "assistant",
    content: "",
    reasoning: "",
    settings, // the model, system prompt and sampling fields that it was asked with
    promptIds: [], // the templated conversation before it
    tokens: [], // {id, token, bytes, logprob} of each token, reasoning included
    coloured: false, // whether it is shown as tokens
    usage: null,
    tokensPerSecond: null,
    end: null, // null while it streams, then "stop", "length", "stopped" or "error"
    error: null,
  };
}

/**
 * Streams the reply to `messages` into `answer`, calling `changed` after each piece. Never throws.
 * With `picked`, a token's id, the reply goes on from the answer's tokens and that one.
 */
export async function streamAnswer(answer, messages, picked, signal, changed) {
  const kept = answer.tokens.map((token) => token.id);
  const { system, ...settings } = answer.settings; // the system prompt is among the messages
  const body = {
    ...settings,
    messages,
    stream: true,
    stream_options: { include_usage: true },
    logprobs: true,
    return_token_ids: true,
    ...(picked !== undefined && { answer_start: [...kept, picked] }),
  };
  const speed = speedometer();
  let end;
  try {
    for await (const chunk of events(await request("v1/chat/completions", body, signal))) {
      const { delta, logprobs, finish_reason } = chunk.choices[0] ?? {};
      answer.content += delta?.content ?? "";
      answer.reasoning += delta?.reasoning_content ?? "";
      answer.tokens.push(...(logprobs?.content ?? []));
      answer.promptIds = chunk.prompt_token_ids?.slice(0, -kept.length || undefined) ?? answer.promptIds;
      answer.usage = chunk.usage ?? answer.usage;
      if (logprobs) answer.tokensPerSecond = speed(answer.tokens.length);
      end = finish_reason ?? end;
      changed();
    }
  } catch (error) {
    end = signal.aborted ? "stopped" : "error";
    answer.error = signal.aborted ? null : error.message;
  }
  answer.end = end;
}

/** Tokens per second since the first ones arrived, which leaves out the time to read the prompt. */
function speedometer() {
  let first;
  return (count) => {
    first ??= { count, time: performance.now() };
    const seconds = (performance.now() - first.time) / 1000;
    return seconds > 0.02 ? (count - first.count) / seconds : null;
  };
}
