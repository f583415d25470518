// The half of a session that stays with this origin. The other half, the cookie, goes to every port of the host.

export const HEADER = "Gradserve-Proof";
const ITEM = "gradserve-proof";

export function storedProof() {
  try {
    return localStorage.getItem(ITEM);
  } catch {
    return null; // the browser blocks storage, which a service with no keys does not need
  }
}

export const keepProof = (proof) => localStorage.setItem(ITEM, proof);

export function dropProof(proof) {
  if (proof && proof === storedProof()) localStorage.removeItem(ITEM);
}

export function send(address, proof, options = {}) {
  const headers = proof ? { [HEADER]: proof } : {};
  return fetch(address, { ...options, headers, signal: AbortSignal.timeout(20000) });
}
