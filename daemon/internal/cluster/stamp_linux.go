package cluster

import "golang.org/x/sys/unix"

// fileStamp changes whenever a file has to be read again.
type fileStamp struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

func (f *File) stamp() fileStamp {
	var st unix.Stat_t
	if unix.Stat(f.path, &st) != nil {
		return fileStamp{}
	}
	if st.Mode&unix.S_IFMT != unix.S_IFREG {
		// A pipe that gave the first list has no second one.
		return fileStamp{inode: st.Ino}
	}
	return fileStamp{inode: st.Ino, size: st.Size, changed: st.Ctim}
}
