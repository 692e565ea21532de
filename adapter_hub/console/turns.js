/** A turn as one text, with a line for each tool that it calls. */
export function spellTurn({ content, tool_calls: calls = [] }) {
  const lines = calls.map(
    ({ function: call }) => `${call.name}(${JSON.stringify(call.arguments)})`,
  );
  return [content, ...lines].filter(Boolean).join("\n");
}
