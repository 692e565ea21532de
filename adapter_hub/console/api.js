// Paths are relative, so that the console also works behind a proxy's prefix.

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const rememberKey = (key) => sessionStorage.setItem("key", key);
export const adapterPath = (name, action = "") => `admin/adapters/${encodeURIComponent(name)}${action}`;

export async function send(method, path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  let response;
  try {
    response = await fetch(path, { method, headers, signal, body: body instanceof FormData ? body : JSON.stringify(body) });
  } catch (error) {
    throw signal?.aborted ? error : new ApiError(0, "The hub does not answer. Is it still running?");
  }
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new ApiError(response.status, reply?.error?.message ?? `The hub answered ${response.status}.`);
}

export async function call(method, path, body) {
  const response = await send(method, path, body);
  return response.status === 204 ? null : response.json();
}

export const get = (path) => call("GET", path);

export async function* events(path, body, signal) {
  const response = await send("POST", path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const frames = (pending + read.value).split("\n\n");
    pending = frames.pop();
    for (const frame of frames.filter((text) => text.startsWith("data: {"))) {
      const event = JSON.parse(frame.slice(6));
      if (event.error) throw new ApiError(500, event.error.message);
      yield event;
    }
  }
}

export async function download(path, filename) {
  const href = URL.createObjectURL(await (await send("GET", path)).blob());
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10000);
}

/** The adapters that this hub can serve. */
export const servable = async () => (await get("admin/adapters")).data.filter((adapter) => adapter.base);
