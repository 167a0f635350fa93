// Keeping the chat while the tab reloads or shows another page. Where the browser denies storage, nothing is kept.
//
// Text is in sessionStorage, which belongs to one tab and ends with it. Files are too large for that, so they are in
// IndexedDB. No tab can tell that another has closed, so each visit deletes the files that have not been used lately.

const NAME = `playground ${location.pathname}`; // several servers may share a host, under different prefixes
const FILE_LIFETIME_MS = 24 * 60 * 60 * 1000;

export function saveState(state) {
  try {
    sessionStorage.removeItem(NAME); // so that an older chat does not come back if this one is too large
    sessionStorage.setItem(NAME, JSON.stringify(state));
  } catch (error) {
    console.warn("The chat could not be kept.", error);
  }
}

export function loadState() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME));
  } catch {
    return null;
  }
}

export function saveFile(id, file) {
  return withFiles((files) => files.put({ file, used: Date.now() }, id));
}

/** Resolves to undefined if the file is gone. */
export async function loadFile(id) {
  const file = (await withFiles((files) => files.get(id)))?.file;
  if (file) await saveFile(id, file);
  return file;
}

export function deleteFile(id) {
  return withFiles((files) => files.delete(id));
}

export async function deleteOldFiles() {
  const old = IDBKeyRange.upperBound(Date.now() - FILE_LIFETIME_MS);
  const ids = await withFiles((files) => files.index("used").getAllKeys(old));
  await Promise.all((ids ?? []).map(deleteFile));
}

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open(NAME);
  opening.onupgradeneeded = () => opening.result.createObjectStore("files").createIndex("used", "used");
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

/** Resolves to the result of the request that `use` makes, once it is committed. */
async function withFiles(use) {
  try {
    const transaction = (await database).transaction("files", "readwrite");
    const request = use(transaction.objectStore("files"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request.result;
  } catch (error) {
    console.warn("The browser's storage for files is not available.", error);
  }
}
