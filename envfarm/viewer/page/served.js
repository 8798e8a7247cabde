// Asks the server.

export async function askServer(question, query = {}) {
  const response = await fetch(`api/${question}?${new URLSearchParams(query)}`);
  if (!response.ok) throw new Error(`The server answered ${response.status}.`);
  return response.json();
}
