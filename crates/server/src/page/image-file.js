// Turns a file that the user gave into an image's `data:` URL.

const SIGNATURE_BYTES = 12;
/** A file's name may lie about its kind, so its first bytes decide. */
const SIGNATURES = {
  "image/png": /^\x89PNG/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/webp": /^RIFF.{4}WEBP/s,
  "image/gif": /^GIF8[79]a/,
};

/**
 * @param {File} file
 * @returns {Promise<string | undefined>} Its media type, if the server reads that kind of image.
 */
export async function imageType(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, SIGNATURE_BYTES).arrayBuffer()));
  return Object.entries(SIGNATURES).find(([, signature]) => signature.test(start))?.[0];
}

/**
 * @param {File} file
 * @param {string} type
 * @returns {Promise<string>}
 */
export function dataUrl(file, type) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(String(reader.result)));
    reader.addEventListener("error", () => reject(reader.error));
    reader.readAsDataURL(new Blob([file], { type }));
  });
}
